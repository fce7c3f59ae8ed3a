"""The arguments of `fxmend.lower` that are not the model's, checked before any work is done."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

import pydantic
from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, InstanceOf, ValidationError
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fxmend.diagnostics import InputError, Target, ToolchainError
from fxmend.diagnostics.recipe import Recipe
from fxmend.lowering.backends.backend import backend_of
from fxmend.lowering.backends.qnn import Qnn
from fxmend.lowering.devices.choice import runner_on
from fxmend.lowering.devices.runner import DeviceRunner
from fxmend.lowering.toolchain.resolve import resolve_toolchain
from fxmend.passes.checking.pipeline import Pipeline
from fxmend.passes.checking.toolchain import Feature

_Paths = Annotated[tuple[str, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str) else v)]
# Older pydantic resolves a dataclass's annotations even for `InstanceOf`, and fails on these.
_UNCHECKED = pydantic.GetPydanticSchema(lambda _, handler: handler(Any))
_METRIC = "Give as metric a function of the model's and the program's outputs, and its floor."


class Settings(BaseModel, frozen=True):
    target: Target
    pipeline: Annotated[Pipeline, _UNCHECKED]
    select: tuple[str, ...] | None = None
    ignore: tuple[str, ...] = ()
    """These two have chosen the pipeline's rules, and are kept for the recipe."""
    verify: bool = True
    strict: bool = False
    layers: bool = False
    tolerance: float | None = Field(default=None, allow_inf_nan=False)
    metric: tuple[Callable[[Any, Any], Any], FiniteFloat] | None = None
    mixed_precision: bool = True
    max_bytes: int | None = Field(default=None, gt=0)
    spare_bytes: int | None = None
    """What `max_bytes` leaves for the lifts of one method."""
    recipe: Recipe | None = None
    quantized_io: bool = False
    java_types: bool = False
    buckets: Any = None
    padding: Any = None
    constant_methods: Annotated[dict[str, Any], BeforeValidator(lambda v: v or {})] = {}
    share_weights: bool = False
    state_as_io: bool = False
    max_context_bytes: int | None = Field(default=None, gt=0)
    keep_float: _Paths = ()
    keep_on_cpu: _Paths = ()
    xnnpack_fallback: bool = False
    min_partition_operators: int = Field(default=0, ge=0)
    quantizer: Any = None
    compiler_specs: list[Any] | None = None
    budget: float = Field(default=600.0, ge=0)
    started: float = Field(default_factory=time.monotonic)
    """The budget counts from here."""
    timeout: float | None = Field(default=None, gt=0)
    progress: Callable[[str], None] | None = None
    device: InstanceOf[DeviceRunner] | None = None
    app_qnn: str | None = Field(default=None, pattern=r"^v?\d+(\.\d+)+$")

    @classmethod
    def checked(cls, device: Any = None, runner: Any = None, **given: Any) -> Settings:
        if recipe := given.get("recipe"):
            options = recipe.options.model_dump(exclude={"select", "ignore"})
            given |= {key: value for key, value in options.items() if not given.get(key)}
        try:
            settings = cls(**given)
        except ValidationError as error:
            first = error.errors()[0]
            if first["loc"][0] == "metric":
                raise InputError(f"{_METRIC} {first['msg']}.") from None
            value = " ".join(repr(first["input"]).split())[:60]
            raise InputError(f"{first['loc'][0]} cannot be {value}. {first['msg']}.") from None
        if conflict := settings._conflict():
            raise InputError(conflict)
        if device is not None and not settings.verify:
            raise InputError("verify=False executes nothing on the device. Leave one of them out.")
        return settings.model_copy(update={"device": runner_on(device, runner, settings.target)})

    def with_toolchain(self) -> Settings:
        """Probe the installed ExecuTorch, and give the settings whose pipeline goes on into it."""
        toolchain = resolve_toolchain(self.target, self.pipeline.passes)
        if self.quantized_io and (why := dict(toolchain.failed_probes).get(Feature.EDGE_PASSES)):
            raise ToolchainError(f"This ExecuTorch does not allow quantized_io on QNN ({why}).")
        return self.model_copy(update={"pipeline": replace(self.pipeline, toolchain=toolchain)})

    def _conflict(self) -> str | None:
        name = self.target.name
        if self.quantizer is not None and not hasattr(self.quantizer, "annotate"):
            return f"The quantizer is a {type(self.quantizer).__name__}. Give a PT2E Quantizer."
        for option in ("quantizer", "keep_float"):
            if getattr(self, option) and not self.target.quantized:
                return f"{option} is for quantized targets, and {name} is a float target."
        if self.quantized_io and (self.target.numbers.dynamic or not self.target.quantized):
            return f"quantized_io needs activations with fixed ranges, and {name} has none."
        for option in Qnn.options:
            if getattr(self, option) and option not in backend_of(self.target).options:
                return f"{option} is for QNN targets, and the target is {name}."
        if self.share_weights and (self.quantized_io or self.compiler_specs):
            return "share_weights takes neither quantized_io nor compiler_specs. Leave one out."
        for key, value in self.constant_methods.items():
            if not all(isinstance(v, int | float | str | Tensor) for v in tree_leaves(value)):
                return f"The constant method {key} must give numbers, strings or tensors."
        if not all(hasattr(spec, "key") for spec in self.compiler_specs or ()):
            return "Give as compiler_specs what generate_qnn_executorch_compiler_spec returns."
        for option in ("tolerance", "metric"):
            if getattr(self, option) is not None and not self.verify:
                return f"A {option} cannot be held with verify=False. Leave one of them out."
        if self.tolerance is not None and self.metric:
            return "A metric decides in place of the tolerance. Leave one of them out."
        return None
