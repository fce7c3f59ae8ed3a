"""What an entry of the operator table writes its call with: arguments and operands that fit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from fxmend.testing.chooser import Chooser
from fxmend.testing.script import OMIT, Script, Variable, call


class Builder(Script, Chooser):
    def __init__(self, chooser: Chooser, seed: int, quantized: bool) -> None:
        Chooser.__init__(self, chooser.below, chooser.nested, chooser.advise)
        Script.__init__(self, seed, quantized)
        self.quantized = quantized

    def maybe(self, value: object, probability: float = 0.5) -> Any:
        """An argument that may be left out."""
        return value if self.chance(probability) else OMIT

    def axis(self, x: Variable, among: Sequence[int] | None = None) -> int:
        """An axis, counted from either end. Long axes come first, for most work is along them."""
        axes = among or range(max(1, x.rank))
        long = [axis for axis in axes if x.rank and x.shape[axis] > 1]
        return self.either_end(x, self.pick(*long * 4, *axes))

    def either_end(self, x: Variable, axis: int) -> int:
        return axis - max(1, x.rank) if self.chance(0.4) else axis

    def axes(self, x: Variable) -> tuple[int, ...]:
        count = min(max(1, x.rank), self.pick(1, 2, 2, 3))
        return tuple(self.either_end(x, a) for a in self.shuffled(max(1, x.rank))[:count])

    def call(self, function: str, *args: object, **options: object) -> str:
        """A call whose options, given in the signature's order, go by position or by keyword."""
        positional = list(args)
        if self.chance(0.4):
            for name, value in list(options.items()):
                if value is OMIT:
                    break
                positional.append(options.pop(name))
        return call(function, *positional, **options)

    def method(self, name: str, x: Variable, *args: object, **options: object) -> str:
        """`x.name(...)` or `torch.name(x, ...)`."""
        if self.chance(0.35):
            return self.call(f"torch.{name}", x, *args, **options)
        return self.call(f"{x}.{name}", *args, **options)

    def layer_or_function(
        self, layer: str, function: str, x: Variable, *args: object, **options: object
    ) -> str:
        """`nn.Layer(...)(x)` or `F.function(x, ...)`."""
        if self.chance(0.4):
            return f"{self.layer(function + '_', call(f'nn.{layer}', *args, **options))}({x})"
        return call(f"F.{function}", x, *args, **options)

    def weight(self, *shape: int, fan_in: int = 1, stem: str = "weight") -> Variable:
        scale = f" * {fan_in**-0.5:.2g}" if fan_in > 1 else ""
        return self.encoded(self.parameter(f"torch.randn({shape}){scale}", stem))

    def constant(self, shape: tuple[int, ...]) -> Variable:
        """A weight, or a small subgraph that no input reaches."""
        form = self.pick("weight", "weight", "weight", "buffer", "computed", "moved", "made")
        if form == "buffer":
            return self.encoded(self.buffer(f"torch.randn({shape})"))
        if form == "computed":
            code = self.pick("{}.sigmoid()", "({} * 0.5 + 1)", "{}.tanh()").format(
                self.weight(*shape)
            )
        elif form == "moved" and len(shape) > 1:
            swapped = self.weight(*shape[:-2], shape[-1], shape[-2])
            code = f"{swapped}.transpose(-1, -2)"
        elif form == "moved":
            code = f"{self.weight(math.prod(shape))}.view({shape})"
        elif form == "made":
            count = math.prod(shape)
            ramp = f"(torch.arange(1, {count + 1}) / {count}).view({shape})"
            code = self.pick(f"torch.full({shape}, 0.75)", f"torch.ones({shape})", ramp)
        else:
            return self.weight(*shape)
        return Variable(code, self.evaluate(code))

    def operand(self, shape: tuple[int, ...], unlike: Variable | None = None) -> Variable:
        """Another tensor of this shape: an earlier one, a new input or a constant."""
        earlier = [
            value
            for value in self.values
            if value.shape == shape
            and value.tensor.dtype is torch.float32
            and not (unlike and _cancels(value, unlike))
        ]
        form, place = self.pick("input", "constant", "earlier", "earlier"), self.below(8)
        if form == "earlier" and earlier:
            return earlier[place % len(earlier)]
        if form == "constant" or (form == "earlier" and place % 2):
            return self.constant(shape)
        return self.encoded(self.input(f"torch.randn({shape})"))

    def broadcastable(self, x: Variable) -> tuple[int, ...]:
        """A shape that broadcasts to that of `x`."""
        form = self.pick("same", "same", "same", "last", "channels", "lower", "ones")
        if form == "last":
            return x.shape[-1:]
        if form == "channels" and x.rank > 2:
            return (1,) * self.below(2) + (x.shape[1],) + (1,) * (x.rank - 2)
        if form == "same":
            return x.shape
        kept = x.shape[self.integer(0, x.rank) :] if form == "lower" else x.shape
        return tuple(1 if self.chance(0.35) else size for size in kept)

    def indices(self, shape: tuple[int, ...], bound: int, narrow: bool = False) -> Variable:
        dtype = self.maybe("torch.int32", 0.25 if narrow else 0)
        return self.given(call("torch.randint", bound, shape, dtype=dtype), "index")

    def mask(self, shape: tuple[int, ...]) -> Variable:
        return self.given(f"torch.rand({shape}) < 0.4", "mask")

    def given(self, making: str, stem: str) -> Variable:
        """A buffer or an input."""
        return (
            self.input(making, stem) if self.chance(0.4) else self.buffer(making, f"fixed_{stem}")
        )

    def positive(self, x: Variable) -> Variable:
        """`x`, or something made of it, that stays well above zero."""
        if x.tensor.min() >= 0.25:
            return x
        code = self.pick("({}.abs() + 0.5)", "({}.sigmoid() + 0.25)", "({}.relu() + 1)").format(x)
        return Variable(code, self.evaluate(code))

    def bounded(self, x: Variable, peak: float) -> Variable:
        if x.peak <= peak:
            return x
        code = f"({x} * {2.0 ** -math.ceil(math.log2(x.peak / peak))})"
        return self.let(code[1:-1]) if x in self.values else Variable(code, self.evaluate(code))

    def varied(self, x: Variable, spread: torch.Tensor) -> Variable:
        """`x` for a norm, with a weight added if any `spread` that it divides by is small."""
        if spread.min() >= 0.1 * max(x.rms, 0.2):
            return x
        return self.let(f"{self.bounded(x, 2)} + {self.weight(*x.shape)}")

    def untied(self, x: Variable, axis: int | None) -> Variable:
        """`x`, with a weight added if it has equal elements, which backends may order freely."""
        lines = x.tensor.flatten() if axis is None or not x.rank else x.tensor.movedim(axis, -1)
        if (lines.sort().values.diff() > 1e-5 * x.peak).all():
            return x
        return self.let(f"{x} + {self.weight(*x.shape)}")

    def threshold(self, x: Variable) -> float:
        """A number in the widest gap between middling elements, so that rounding flips few."""
        ordered = x.tensor.flatten().unique()
        middle = ordered[len(ordered) // 4 : len(ordered) - len(ordered) // 4]
        if len(middle) < 2:
            return round(middle[0].item() - 0.5, 1)
        widest = int(middle.diff().argmax())
        return round(middle[widest : widest + 2].mean().item(), 3)

    def writable(self, x: Variable) -> Variable:
        return x if self.is_writable(x) else self.let(self.pick(f"{x}.clone()", f"{x} * 0.5"))

    def encoded(
        self, x: Variable, widen: float = 1, read_as: float = 1, keep: bool = False
    ) -> Variable:
        """In a quantized model, `x` behind a q/dq pair that spans its values.

        The dequantize has `read_as` times the scale. With `keep`, `x` stays for other readers.
        """
        if not self.quantized or x.tensor.dtype is not torch.float32:
            return x
        low, high = min(0, x.tensor.min().item()), max(0, x.tensor.max().item())
        scale = float(f"{widen * 1.01 * max(high - low, 0.01) / 255:.3g}")
        read_scale = OMIT if read_as == 1 else scale * read_as
        code = call("qdq", x, scale, round(-low / scale), read_scale=read_scale)
        if x not in self.values:
            return Variable(code, self.evaluate(code))
        if not keep:
            self.values.remove(x)  # as after PT2E, no later step reads it but through the pair
        return self.let(code)


def _cancels(a: Variable, b: Variable) -> bool:
    """Whether the sum or difference of two tensors is small beside them."""
    left = min((a.tensor - b.tensor).norm(), (a.tensor + b.tensor).norm())
    return bool(left <= 0.3 * b.tensor.norm())
