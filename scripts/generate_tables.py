"""Write the tables that let `diagnose` work without ExecuTorch, from the installed ExecuTorch.

usage: python scripts/generate_tables.py [FOLDER]    (default: this checkout)
"""

import json
import os
import sys
from pathlib import Path

# With the variable unset, importing the Qualcomm backend downloads an SDK.
os.environ.setdefault("QNN_SDK_ROOT", "")


def socs():
    from executorch.backends.qualcomm.serialization.qc_schema import _soc_info_table

    return {
        chip.name: {
            "id": int(chip),
            "htp": int(info.htp_info.htp_arch),
            "vtcm_mb": info.htp_info.vtcm_size_in_mb,
        }
        for chip, info in sorted(_soc_info_table.items(), key=lambda row: row[0].name)
    }


def operators():
    import executorch.kernels.quantized  # noqa: F401
    from executorch.backends.qualcomm.builders.node_visitor_manager import _node_visitor_dict
    from executorch.backends.qualcomm.partition import common_defs
    from executorch.backends.qualcomm.partition.utils import get_skip_decomp_table
    from executorch.backends.qualcomm.quantizer.annotators.htp_rules import get_rules
    from executorch.backends.vulkan.op_registry import vulkan_supported_ops
    from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
    from executorch.runtime import Runtime

    refused = common_defs.not_supported_operator + common_defs.to_be_implemented_operator
    kernels = Runtime.get().operator_registry.operator_names
    tables = {
        "qnn_builders": set(_node_visitor_dict) - {op.__name__ for op in refused},
        "qnn_kept_whole": map(str, get_skip_decomp_table()),
        "qnn_annotated": (str(op) for op in get_rules() if hasattr(op, "_schema")),
        "xnnpack": (f"aten.{config.target_name}" for config in ALL_PARTITIONER_CONFIGS),
        "vulkan": (getattr(op, "__name__", op) for op in vulkan_supported_ops),
        "cpu_kernels": (name.split(".")[0].replace("::", ".") for name in kernels),
    }
    return {
        table: sorted({name for name in names if name.startswith("aten.")})
        for table, names in tables.items()
    }


if __name__ == "__main__":
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1]
    tables = {"diagnostics/socs.json": socs(), "passes/graph/operators.json": operators()}
    for path, table in tables.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(json.dumps(table, indent=1) + "\n")
