"""How long `lower` takes on real models, beside stock's quantizing, lowering and executing once.

python benchmarks/turnaround.py [NAME ...]

Times are by the clock, so leave the machine idle. `OMP_NUM_THREADS=1` holds both to one core.
Each figure comes from a process of its own, once its imports and a first small lowering are done.
`again` is a second process that finds the first one's cache. Its ratio is to that first process,
and both include their imports and the loading of the model.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import Model
from detector import detector
from real_inputs import SENTENCES, photographs
from torch.utils._pytree import tree_leaves

import fxmend
from fxmend.lowering.toolchain.find import worker_environment


def dinov2_small():
    from transformers import AutoModel

    vit = AutoModel.from_pretrained("facebook/dinov2-small")
    model = Model(lambda m, image: m.vit(image).pooler_output, vit=vit).eval()
    return model, "qnn:SM8650:8a8w", photographs(112)[:8]


def smollm2():
    import transformers
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    name, cache = "HuggingFaceTB/SmolLM2-135M-Instruct", {"batch_size": 1, "max_cache_len": 64}
    lm = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    lm.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config=cache
    )
    step = TorchExportableModuleWithStaticCache(lm)
    model = Model(lambda m, ids, at: m.step(input_ids=ids, cache_position=at), step=step).eval()
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(" ".join(SENTENCES))[:48]
    samples = [(torch.tensor([[token]]), torch.tensor([at])) for at, token in enumerate(ids)]
    return model, "xnnpack:8da8w", samples


def with_norms(gain, shift):
    return lambda: (detector(gain, shift), "qnn:QCM6490:8a8w", photographs(128)[:8])


MODELS = {
    "detector": with_norms(0.7, 1.5),
    "detector_with_lifts": with_norms(1.0, 0.6),
    "detector_beyond_reach": with_norms(1.0, 0.0),
    "dinov2_small": dinov2_small,
    "smollm2": smollm2,
}


def stock_quantizer(target):
    if target.backend == "xnnpack":
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

        config = xnnpack.get_symmetric_quantization_config(True, is_dynamic=target.numbers.dynamic)
        return xnnpack.XNNPACKQuantizer().set_global(config)
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset

    quantizer = QnnQuantizer(soc_model=QcomChipset[target.soc])
    quantizer.set_default_quant_config(QuantDtype.use_8a8w, is_conv_per_channel=True)
    return quantizer


def by_stock(model, target, samples):
    from executorch.runtime import Runtime  # isort: skip
    import executorch.kernels.quantized  # noqa: F401
    from executorch.backends.qualcomm.utils import utils as qnn
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    target, inputs = fxmend.Target.parse(target), samples[0]
    prepared = prepare_pt2e(torch.export.export(model, inputs).module(), stock_quantizer(target))
    with torch.no_grad():
        for sample in samples:
            prepared(*sample)
        quantized = convert_pt2e(prepared)
        if target.backend == "qnn":
            htp = qnn.generate_htp_compiler_spec(use_fp16=False)
            specs = qnn.generate_qnn_executorch_compiler_spec(qnn.QcomChipset[target.soc], htp)
            edge = qnn.to_edge_transform_and_lower_to_qnn(quantized, inputs, specs)
        else:
            program = torch.export.export(quantized, inputs)
            edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    loaded = Runtime.get().load_program(bytes(edge.to_executorch().buffer))
    loaded.load_method("forward").execute(tree_leaves(inputs))
    return ""


def by_fxmend(model, target, samples):
    report = fxmend.lower(model, samples[0], target, calibration=samples).report
    return f"{'ok' if report.ok else 'not ok'}, {len(report.lifted)} lifted"


def measure(way, name, result):
    torch.backends.mkldnn.enabled = way != "stock" or name == "smollm2"  # it crashes beside QNN
    lower, given = by_stock if way == "stock" else by_fxmend, MODELS[name]()
    lower(torch.nn.Conv2d(1, 1, 1).eval(), given[1], [(torch.linspace(0, 1, 4).view(1, 1, 2, 2),)])
    started = time.perf_counter()
    remark = lower(*given)
    Path(result).write_text(f"{time.perf_counter() - started} {remark}")
    os._exit(0)  # native teardown prints pages of leak warnings


def in_process(way, name, folder):
    """Give the seconds of the lowering and of the entire process, and a remark."""
    qnn = worker_environment(Path(tempfile.mkdtemp(dir=folder))) if way == "stock" else os.environ
    command = [sys.executable, __file__, "--measure", way, name, folder / "result"]
    environment = {**qnn, "FXMEND_CACHE_DIR": str(folder / "cache")}
    started = time.perf_counter()
    subprocess.run(command, env=environment, check=True, capture_output=True)
    seconds, remark = (folder / "result").read_text().split(" ", 1)
    return float(seconds), time.perf_counter() - started, remark


def main(names):
    print("| model | stock | `lower` | outcome | again |\n|---|---|---|---|---|")
    of_stock = {}
    for name in names:
        # The detectors differ only in their weights, which stock's time does not depend on.
        graph = "detector" if name.startswith("detector") else name
        with tempfile.TemporaryDirectory() as folder:
            if graph not in of_stock:
                of_stock[graph] = in_process("stock", graph, Path(folder))
            stock = of_stock[graph]
            own, again = (in_process("own", name, Path(folder)) for _ in range(2))
        cells = f"{stock[0]:.0f} s", f"{own[0] / stock[0]:.2f}", own[2], f"{again[1] / own[1]:.2f}"
        print("", name, *cells, "", sep=" | ", flush=True)


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["--measure"] else main(sys.argv[1:] or MODELS)
