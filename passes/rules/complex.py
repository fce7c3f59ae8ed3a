"""Complex numbers, carried as pairs of real tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map_only

from fxmend.diagnostics import Effect
from fxmend.passes.checking.call import Call
from fxmend.passes.checking.pipeline import RuleSet
from fxmend.passes.checking.rule import Rule, Violation
from fxmend.passes.checking.witness import Witness
from fxmend.passes.forms.fourier import Pair, overlap_added, short_time, transform
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import constants
from fxmend.passes.graph.ops import CASTS, MOVES, aten, call_by_name, family_of, ops
from fxmend.passes.graph.tensors import tensors_of
from fxmend.passes.rewriting.rewrite import Declined, Rewrite

# What ExecuTorch's CPU kernels do with complex tensors.
_ON_THE_CPU = ops("fft_rfft fft_irfft view_as_real")
_LINEAR = MOVES | ops(
    "cat stack sum mean neg roll cumsum index pad constant_pad_nd fft_fftshift fft_ifftshift"
)
_TRANSFORMS = {
    getattr(aten, f"fft_{kind}{axes}"): kind
    for kind in ("fft", "ifft", "rfft", "irfft")
    for axes in ("", "2", "n")
}


def _is_complex(node: Node) -> bool:
    return any(tensor.is_complex() for tensor in tensors_of(node))


def _complex_work(draft: Draft) -> list[Node]:
    return [
        node
        for node in draft.operations
        if node.users
        and node not in draft.analysis(constants)
        and node.target is not operator.getitem
        if family_of(node.target) is aten.stft
        or any(map(_is_complex, (node, *node.all_input_nodes)))
    ]


def _operators(draft: Draft) -> set[Any]:
    return {family_of(node.target) for node in draft.analysis(_complex_work)}


class ComplexNumbers(Rule):
    """No delegate takes complex numbers, and the CPU has little more than `rfft` and `irfft`.

    The fix carries real and imaginary parts apart. A transform becomes products with stored
    matrices, in n log n where its length has small factors. That rounds differently, by some 1e-6
    of the largest value, and squares overflow where `abs` would not. A complex output has no fix.
    """

    code: str = "CPX001"
    effect: Effect = Effect.CRASH
    remedy: str = "computes on real and imaginary parts apart"
    exact: bool = False
    help: str = "Return `torch.view_as_real` of a complex result, and take inputs likewise."
    witness = Witness(lambda x: torch.fft.irfft(torch.polar(x.exp(), x)), (3, 5))

    def check(self, call: Call) -> Violation | None:
        if call.node not in call.analysis(_members):
            return None
        message = f"{call.name} works on complex numbers"
        # Only QNN's flow skips the check of types that refuses `abs`.
        if call.analysis(_operators) <= _ON_THE_CPU | (
            {aten.abs} if call.target.backend == "qnn" else set()
        ):
            is_returned = any(map(_is_complex, call.draft.output.all_input_nodes))
            stays = call.target.backend != "qnn" or is_returned
            return None if stays else Violation(message, Effect.CPU_FALLBACK)
        # Its readers take its parts, and then it goes.
        is_joint = call.op is aten.complex and call.draft.output not in call.node.users
        return None if is_joint else Violation(message)

    def rewrite(self, call: Call) -> Rewrite:
        def parts(operand: Node) -> Any:
            if family_of(operand.target) is aten.complex:
                return _PARTS, *operand.args
            return operand

        if not (form := _form_of(call)):
            raise Declined("it has no form in real numbers")
        return Rewrite(_on_pairs, form, map_arg(dict(call.arguments), parts))


def _members(draft: Draft) -> set[Node]:
    return set(draft.analysis(_complex_work))


_PARTS = "real and imaginary parts"


def _on_pairs(form: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    def opened(value: Any) -> Any:
        if isinstance(value, tuple) and value[:1] == (_PARTS,):
            return (
                Pair(*torch.broadcast_tensors(*value[1:]))
                if value[1].shape != value[2].shape
                else Pair(*value[1:])
            )
        if isinstance(value, list | tuple):
            return list(map(opened, value))
        if isinstance(value, Tensor) and value.is_complex():
            return Pair(*torch.view_as_real(value.resolve_conj()).unbind(-1))
        return value

    result = form({name: opened(value) for name, value in arguments.items()})
    return tree_map_only(Pair, lambda pair: torch.complex(*pair), result, is_leaf=_is_pair)


def _is_pair(value: Any) -> bool:
    return isinstance(value, Pair)


def _form_of(call: Call) -> Callable[..., Any] | None:
    if call.op in _TRANSFORMS:
        return _keyed(_fourier, _TRANSFORMS[call.op])
    if call.op in _FORMS:
        return _keyed(_in_order, _FORMS[call.op])
    if call.op in CASTS and call.result.is_complex():
        return _keyed(_cast, call.result.dtype.to_real())
    if call.op in _LINEAR and not call.get("value"):
        return _keyed(_part_by_part, call.node.target)
    return None


@functools.cache
def _keyed(function: Any, *leading: Any) -> Any:
    """Equal rewrites are traced once, and known by their function."""
    return functools.partial(function, *leading)


def _in_order(function: Any, arguments: dict[str, Any]) -> Any:
    return function(*arguments.values())


def _cast(dtype: torch.dtype, arguments: dict[str, Any]) -> Pair:
    return _paired(next(iter(arguments.values()))).map(lambda part: part.to(dtype))


def _part_by_part(target: Any, arguments: dict[str, Any]) -> Any:
    name, first = next(iter(arguments.items()))

    def on(part: int) -> Any:
        value = first[part] if _is_pair(first) else [_paired(each)[part] for each in first]
        rest = {key: v.re if _is_pair(v) else v for key, v in arguments.items()}
        return call_by_name(target, {**rest, name: value})

    re, im = on(0), on(1)
    return Pair(re, im) if isinstance(re, Tensor) else list(map(Pair, re, im))


def _fourier(kind: str, arguments: dict[str, Any]) -> Any:
    x, sizes, dims, norm = arguments.values()
    shape = (x.re if _is_pair(x) else x).shape
    sizes = [sizes] if isinstance(sizes, int) else sizes
    dims = [dims] if isinstance(dims, int) else dims or range(-len(sizes or shape), 0)
    dims = [dim % len(shape) for dim in dims]
    own = [2 * (shape[d] - 1) if kind == "irfft" and d == dims[-1] else shape[d] for d in dims]
    sizes = [n if n > 0 else usual for n, usual in zip(sizes or own, own, strict=True)]
    return transform(x, sizes, dims, kind, norm)


def _paired(value: Any) -> Pair:
    if isinstance(value, Tensor):
        return Pair(value, torch.zeros_like(value))
    return value if _is_pair(value) else Pair(value.real, value.imag)


def _sum(sign: int, x: Any, y: Any, alpha: float = 1) -> Pair:
    (x, y), factor = map(_paired, (x, y)), sign * alpha
    parts = zip(x, y, strict=True)
    return Pair(
        *(a + b if factor == 1 else a - b if factor == -1 else a + b * factor for a, b in parts)
    )


def _product(product: Any, x: Any, y: Any) -> Pair:
    if not (_is_pair(y) or isinstance(y, complex)):
        return x.map(lambda part: product(part, y))
    return (
        x.times(_paired(y), product)
        if _is_pair(x)
        else _paired(y).map(lambda part: product(x, part))
    )


def _power_of(z: Pair) -> Tensor:
    return z.re * z.re + z.im * z.im


def _quotient(x: Any, y: Any, rounding_mode: None = None) -> Pair:
    if not (_is_pair(y) or isinstance(y, complex)):
        return x.map(lambda part: part / y)
    y = _paired(y)
    return _product(torch.mul, x, Pair(y.re, -y.im)).map(lambda part: part / _power_of(y))


def _einsum(equation: str, operands: list[Any], path: Any) -> Pair:
    if len(operands) != 2:
        raise Declined("it has more than two operands, or one")
    return _product(functools.partial(torch.einsum, equation), *operands)


def _polar(size: Tensor, angle: Tensor) -> Pair:
    return Pair(size * angle.cos(), size * angle.sin())


def _window(window: Tensor | None, length: int | None, size: int, like: Tensor) -> Tensor:
    window = torch.ones(length or size, dtype=like.dtype) if window is None else window
    spare = size - len(window)
    return F.pad(window, (spare // 2, spare - spare // 2)) if spare else window


def _stft(x: Any, size: int, hop: int | None, length: int | None, window: Any, *rest: Any) -> Any:
    if len(rest) > 4:
        center, mode, *rest = rest  # type: ignore[assignment]
        x = F.pad(x[None], (size // 2, size // 2), mode)[0] if center else x
    normalized, onesided, is_complex, aligned = rest
    if _is_pair(x) or _is_pair(window) or aligned:
        raise Declined("its signal is complex, or aligned to its window")
    bins, scale = size if onesided is False else size // 2 + 1, size**-0.5 if normalized else 1
    spectra = short_time(x, size, hop or size // 4, _window(window, length, size, x), bins, scale)
    return spectra if is_complex else torch.stack(list(spectra), -1)


def _istft(
    z: Pair, size: int, hop: int | None, length: int | None, window: Any, *rest: Any
) -> Tensor:
    center, normalized, _, total, is_complex = rest
    if is_complex or _is_pair(window):
        raise Declined("its signal is complex")
    hop, window = hop or size // 4, _window(window, length, size, z.re)
    spectra = z.map(lambda part: part.transpose(-1, -2))
    frames = transform(spectra, [size], [z.re.dim() - 1], "irfft", "ortho" if normalized else None)
    envelope = overlap_added((window * window).expand(frames.shape[-2:]), hop)
    start = size // 2 * center
    span = slice(start, start + total if total else len(envelope) - start)
    signal = overlap_added(frames * window, hop)[..., span] * (1 / envelope[span])
    return (
        F.pad(signal, (0, total - signal.shape[-1])) if (total or 0) > signal.shape[-1] else signal
    )


_FORMS: dict[Any, Callable[..., Any]] = {
    aten.real: lambda z: z.re,
    aten.imag: lambda z: z.im,
    aten.view_as_real: lambda z: torch.stack(list(z), -1),
    aten.view_as_complex: lambda x: Pair(x[..., 0], x[..., 1]),
    aten.polar: _polar,
    aten.abs: lambda z: _power_of(z).sqrt(),
    aten.angle: lambda z: torch.atan2(z.im, z.re),
    aten.exp: lambda z: _polar(z.re.exp(), z.im),
    aten.square: lambda z: z.times(z),
    **dict.fromkeys(ops("conj _conj conj_physical"), lambda z: Pair(z.re, -z.im)),
    aten.resolve_conj: lambda z: z,
    aten.add: functools.partial(_sum, 1),
    aten.sub: functools.partial(_sum, -1),
    aten.mul: functools.partial(_product, operator.mul),
    **dict.fromkeys(ops("matmul mm bmm"), functools.partial(_product, torch.matmul)),
    aten.einsum: _einsum,
    aten.div: _quotient,
    aten.stft: _stft,
    aten.istft: _istft,
}


class Complex(RuleSet):
    preconditions: tuple[Rule, ...] = (ComplexNumbers(),)
