"""A patch of ExecuTorch's emitter."""

from typing import Any
from unittest import mock

from executorch.exir.emit._emitter import _Emitter


def state_apart_from_constants() -> Any:
    """Named state is looked up among the constants, and gets the index of an equal one."""
    original = _Emitter._tensor_spec_to_evalue

    def emit(self: Any, spec: Any, *rest: Any, **options: Any) -> Any:
        if not spec.const or spec.mem_id is None:
            return original(self, spec, *rest, **options)
        with mock.patch.object(self.program_state, "cached_spec_hash_values", {}):
            return original(self, spec, *rest, **options)

    return mock.patch.object(_Emitter, "_tensor_spec_to_evalue", emit)
