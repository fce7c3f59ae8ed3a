"""Steps that keep state in a buffer: within bounds, as a cache does, or for a long stream."""

from __future__ import annotations

from collections.abc import Callable

from fxmend.testing.builder import Builder
from fxmend.testing.script import Variable

Memory = Callable[[Builder, Variable, int], str]
"""Takes the tensor to remember and the number of calls, and returns the code that recalls it."""


def cache(g: Builder, x: Variable, calls: int) -> str:
    """One row for each call, at a position that the caller gives or that the model counts."""
    rows = g.buffer(f"torch.zeros({(calls, *x.shape)})", "cache")
    if is_given := g.chance(0.6):
        at = g.input("torch.tensor([0])", "position").code
    else:
        at = g.buffer("torch.zeros(1, dtype=torch.long)", "pointer").code
    if g.chance(0.4):
        table = g.layer("positions", f"nn.Embedding({calls}, 1)")
        x = g.let(g.pick(f"{x} + {table}({at})[0, 0]", f"{x} * torch.cos({at}[0] * 0.3)"))
    g.do(g.pick(f"{rows}.index_copy_(0, {at}, {x}[None])", f"{rows}[{at}] = {x}[None]"))
    scores = f"({rows} * {x}).reshape({calls}, -1).mean(1)"
    weights = f"{scores}.masked_fill(torch.arange({calls}) > {at}, float('-inf')).softmax(0)"
    attended = f"({weights}[None] @ {rows}.reshape({calls}, -1)).reshape({x.shape})"
    code = g.pick(attended, f"{rows}.sum(0)", f"{rows}.sum(0) / ({at}[0] + 1)", f"{rows}.amax(0)")
    if is_given:
        return code
    recalled = g.let(code)
    g.do(f"{at}.add_(1)")
    return f"{recalled} + {x}"


def window(g: Builder, x: Variable, calls: int) -> str:
    length = g.pick(4, 12, 24)
    rows = g.buffer(f"torch.zeros({(length, *x.shape)})", "window")
    g.do(f"{rows}.copy_(torch.cat([{rows}[1:], {g.pick(x, f'{x}.abs()')}[None]]))")
    return g.pick(f"{rows}.sum(0)", f"{rows}.mean(0)", f"{x} - {rows}[0]")


def recurrence(g: Builder, x: Variable, calls: int) -> str:
    hidden, gate = g.buffer(f"torch.zeros({x.shape})", "hidden"), f"{x}.sigmoid()"
    plain = f"torch.tanh({g.pick(0.5, -0.7)} * {hidden} + {x})"
    g.do(f"{hidden}.copy_({g.pick(plain, f'{gate} * {hidden} + (1 - {gate}) * {x}.tanh()')})")
    return f"{hidden} + {x}"


def peak(g: Builder, x: Variable, calls: int) -> str:
    highest = g.buffer(f"torch.zeros({x.shape})", "peak")
    g.do(f"{highest}.copy_(torch.maximum({highest} * {g.pick(1, 0.95)}, {x}.abs()))")
    return g.pick(f"{highest} + {x}", f"{x} / ({highest} + 1)")


def total(g: Builder, x: Variable, calls: int) -> str:
    summed = g.buffer(f"torch.zeros({x.shape})", "total")
    g.do(f"{summed}.add_({g.pick(f'{x}.abs()', f'{x}.square()', f'{x}.sigmoid()')})")
    counted = g.chance(0.6) and f"{summed} / {_count(g)}"
    return counted or g.pick(f"{summed} * 0.01 + {x}", f"torch.log1p({summed}) + {x}")


def running_mean(g: Builder, x: Variable, calls: int) -> str:
    mean = g.buffer(f"torch.zeros({x.shape})", "mean")
    g.do(f"{mean}.add_(({x}.abs() - {mean}) / {_count(g)})")
    return g.pick(f"{x} - {mean}", f"{x} / ({mean} + 0.5)")


def slow_average(g: Builder, x: Variable, calls: int) -> str:
    level, kept = g.buffer(f"torch.zeros({x.shape})", "level"), g.pick(0.9, 0.99, 0.999)
    g.do(f"{level}.mul_({kept}).add_({g.pick(1, 10) * (1 - kept):.3g} * {x}.abs())")
    return g.pick(f"{level} + {x}", f"{x} / ({level} + 0.5)")


def clock(g: Builder, x: Variable, calls: int) -> str:
    now = _count(g)
    return g.pick(
        f"{x} + torch.sin({now} * {g.pick(0.01, 0.37)})",
        f"{x} * torch.log({now} + 1.0)",
        f"{x} + {now} % {g.pick(2, 7)}",
    )


def _count(g: Builder) -> Variable:
    calls = g.buffer(f"torch.zeros((), dtype=torch.{g.pick('long', 'float', 'int')})", "count")
    g.do(f"{calls}.add_(1)")
    return calls


BOUNDED: tuple[Memory, ...] = (cache, cache, cache, window, recurrence, peak)
LASTING: tuple[Memory, ...] = (total, total, running_mean, slow_average, clock)
