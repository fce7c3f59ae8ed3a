"""Matrix products and attention."""

from __future__ import annotations

from fxmend.testing.builder import Builder
from fxmend.testing.operators.table import operator, ranks
from fxmend.testing.script import OMIT, Variable, call

_WIDTHS = (4, 8, 3, 5, 2, 1)


@operator(weight=14, ranks=ranks(1))
def linear(g: Builder, x: Variable) -> str:
    features, outputs = x.shape[-1], g.pick(*_WIDTHS, min(16, x.shape[-1]))
    if g.chance(0.25):
        weight = g.operand((outputs, features)) if g.chance(0.3) else None
        weight = weight or g.weight(outputs, features, fan_in=features)
        bias = g.weight(outputs, stem="bias") if g.chance(0.5) else OMIT
        return g.call("F.linear", x, weight, bias=bias)
    making = call("nn.Linear", features, outputs, bias=g.maybe(False, 0.25))
    return f"{g.layer('linear', making)}({x})"


@operator(weight=6, ranks=ranks(1), longest=32)
def matmul(g: Builder, x: Variable) -> str:
    form, width = g.pick("right", "right", "batched", "gram", "left", "vector"), g.pick(*_WIDTHS)
    if form == "vector":
        return f"{x} @ {g.operand(x.shape[-1:])}"
    if form == "gram" and x.rank > 1:
        return f"{x} @ {x}.transpose(-1, -2)"
    if form == "left":
        return f"{g.operand((width, x.shape[-min(2, x.rank)]))} @ {x}"
    batch = tuple(g.pick(size, size, 1) for size in x.shape[:-2]) if form == "batched" else ()
    return call("torch.matmul", x, g.operand((*batch, x.shape[-1], width)))


@operator(weight=1, ranks=[2])
def mm(g: Builder, x: Variable) -> str:
    return g.method("mm", x, g.operand((x.shape[1], g.pick(*_WIDTHS))))


@operator(ranks=[3])
def bmm(g: Builder, x: Variable) -> str:
    return g.method("bmm", x, g.operand((x.shape[0], x.shape[2], g.pick(*_WIDTHS))))


def _scaled_product(function: str, g: Builder, x: Variable) -> str:
    width = g.pick(*_WIDTHS)
    bias = g.operand(g.pick((width,), (*x.shape[:-1], width), (1, width)))
    right = g.operand((*x.shape[:-2], x.shape[-1], width))
    return call(function, bias, x, right, beta=g.maybe(0.5, 0.3), alpha=g.maybe(2, 0.3))


@operator(ranks=[2])
def addmm(g: Builder, x: Variable) -> str:
    return _scaled_product("torch.addmm", g, x)


@operator(weight=1, ranks=[3])
def baddbmm(g: Builder, x: Variable) -> str:
    return _scaled_product("torch.baddbmm", g, x)


@operator(weight=1, ranks=[1], longest=32)
def outer(g: Builder, x: Variable) -> str:
    return call("torch.outer", x, g.operand((g.pick(*_WIDTHS),)))


@operator(ranks=ranks(2, 5), longest=32)
def einsum(g: Builder, x: Variable) -> str:
    left = "abcde"[: x.rank]
    sizes = {**dict(zip(left, x.shape, strict=True)), "z": g.pick(*_WIDTHS)}
    summed = g.pick(*reversed(left))
    shared = left[: g.integer(0, x.rank - 1)].replace(summed, "")
    right = shared + g.pick(f"{summed}z", f"z{summed}")
    result = g.pick(left.replace(summed, "z"), left.replace(summed, "") + "z")
    other = g.operand(tuple(sizes[letter] for letter in right))
    return call("torch.einsum", repr(f"{left},{right}->{result}"), x, other)


@operator(weight=3, ranks=ranks(3, 4), unbatched=True, longest=16)
def attention(g: Builder, x: Variable) -> str:
    x = g.bounded(x, 4)
    shape = (*x.shape[:-2], g.pick(x.shape[-2], x.shape[-2], 5), x.shape[-1])
    key, value = g.bounded(g.operand(shape), 6), g.operand(shape)
    scores, masking = (x.shape[-2], shape[-2]), g.pick("none", "none", "causal", "bool", "added")
    mask = OMIT
    if masking == "bool":
        mask = g.given(f"torch.ones({scores}, dtype=torch.bool).tril()", "mask")
    elif masking == "added":
        mask = g.constant(scores)
    options = {"attn_mask": mask, "is_causal": masking == "causal" or OMIT}
    return call("F.scaled_dot_product_attention", x, key, value, **options, scale=g.maybe(0.3, 0.2))


@operator(ranks=[3], unbatched=True, multiple={-1: 2}, longest=16)
def multi_head_attention(g: Builder, x: Variable) -> str:
    making = call(
        "nn.MultiheadAttention", x.shape[-1], g.pick(1, 2), batch_first=g.maybe(True, 0.8)
    )
    x = g.bounded(x, 4)
    return call(g.layer("attention", making), x, x, x, need_weights=g.maybe(False)) + "[0]"
