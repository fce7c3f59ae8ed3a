"""What each precision is, and what each backend can do. Code asks these, and tests no names."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

BackendName = Literal["qnn", "xnnpack", "vulkan", "portable"]
PrecisionName = Literal["fp32", "fp16", "8a8w", "16a8w", "16a4w", "int8", "8da8w", "8da4w"]


@dataclass(frozen=True)
class Precision:
    """A number format."""

    name: str
    float_bits: int | None = None
    activation_bits: int | None = None
    weight_bits: int | None = None
    block: int | None = None
    """How many weights share a scale, where the layer and the chip allow it."""
    dynamic: bool = False
    """Activations get their ranges as the program runs, and are float between operators."""

    @property
    def quantized(self) -> bool:
        return self.weight_bits is not None


FP32 = Precision("fp32", float_bits=32)
FP16 = Precision("fp16", float_bits=16)
A8W8 = Precision("8a8w", activation_bits=8, weight_bits=8)
A16W8 = Precision("16a8w", activation_bits=16, weight_bits=8)
INT8 = Precision("int8", activation_bits=8, weight_bits=8)
A16W4 = Precision("16a4w", activation_bits=16, weight_bits=4, block=32)
DA8W8 = replace(INT8, name="8da8w", dynamic=True)
DA8W4 = replace(DA8W8, name="8da4w", weight_bits=4, block=32)


@dataclass(frozen=True)
class Capabilities:
    precisions: tuple[Precision, ...]
    """The first is the default, and that of whatever is not quantized."""
    takes_soc: bool = False
    delegates: bool = True
    explains_refusals: bool = False
    """Whether it says why it leaves an operator, so that other forms are worth trying."""
    takes_dynamic_shapes: bool = True
    is_emulated: bool = False
    """Whether this machine executes its programs in software, far slower than a phone."""

    @property
    def floats(self) -> Precision:
        return self.precisions[0]

    def with_activations(self, bits: int) -> Precision | None:
        return next((each for each in self.precisions if each.activation_bits == bits), None)


BACKENDS = {
    "qnn": Capabilities(
        (FP16, A8W8, A16W8, A16W4),
        takes_soc=True,
        explains_refusals=True,
        takes_dynamic_shapes=False,
        is_emulated=True,
    ),
    "xnnpack": Capabilities((FP32, INT8, DA8W8, DA8W4)),
    "vulkan": Capabilities((FP32, FP16), is_emulated=True),
    "portable": Capabilities((FP32,), delegates=False),
}
