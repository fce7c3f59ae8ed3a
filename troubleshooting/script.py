"""A draft as a script that needs only torch and ExecuTorch."""

from __future__ import annotations

import base64
import importlib.metadata
import io
import platform
import re
import textwrap
from collections.abc import Mapping
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
import torch
from torch import Tensor
from torch.fx import Graph, Node

from fxmend.diagnostics import Target
from fxmend.lowering.worker.failure import Failure
from fxmend.passes.graph.draft import ASSERT_METADATA, Draft
from fxmend.passes.graph.evaluate import finite_range
from fxmend.passes.graph.qdq import is_dq, is_quantized
from fxmend.passes.graph.tensors import is_channels_last

_PACKAGES = ("torch", "torchao", "executorch", "onnxruntime-qnn")


class Expression(NamedTuple):
    """A value, and the source that makes it."""

    value: Any
    source: str


def spelt_out(value: Any) -> Expression:
    if not isinstance(value, Tensor):
        return Expression(value, repr(value))
    if value.numel() <= 64:
        return Expression(
            value, _formatted(value, f"torch.tensor({value.tolist()}, dtype={value.dtype})")
        )
    with io.BytesIO() as file:
        torch.save(value.detach().clone(), file)
        return Expression(value, f"stored({base64.b64encode(file.getvalue()).decode()!r})")


def made_up(node: Node, value: Any, seed: int) -> Expression:
    """Random values in about the same range. Indices, masks and single numbers are no weights."""
    if not isinstance(value, Tensor) or value.numel() <= 1:
        return spelt_out(value)
    is_data = value.is_floating_point() or any(is_dq(u) and u.args[0] is node for u in node.users)
    is_constant = node.name.startswith("c_") and not node.name.startswith("c_cut_")
    if (not is_data and is_constant) or value.is_complex():
        return spelt_out(value)
    low, high = (
        float(f"{end:.1g}") if value.is_floating_point() else end for end in finite_range(value)
    )
    generator = torch.Generator().manual_seed(seed)
    values = torch.empty(value.shape).uniform_(low, high, generator=generator)
    made = torch.empty_like(value).copy_(values if value.is_floating_point() else values.round())
    source = f"uniform({list(value.shape)}, {low}, {high}, {seed}, {value.dtype})"
    return Expression(made, _formatted(value, source))


def _formatted(value: Tensor, source: str) -> str:
    return f"{source}.to(memory_format=torch.channels_last)" if is_channels_last(value) else source


def script_of(
    draft: Draft,
    expressions: Mapping[Node, Expression],
    target: Target,
    failure: Failure,
    data: str,
) -> str:
    template = jinja2.Template(
        files(__package__).joinpath("reproducer.py.jinja").read_text(),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    names = {node: f"constant_{place}" for place, node in enumerate(draft.stored)}
    installed = {
        d.name: d.version for name in _PACKAGES for d in importlib.metadata.distributions(name=name)
    }
    return template.render(
        target=target,
        quantize=target.quantized and not draft.analysis(is_quantized),
        failure=" ".join(failure.message.split()),
        data=data,
        versions=", ".join(f"{name} {version}" for name, version in installed.items()),
        python=platform.python_version(),
        constants={name: expressions[node].source for node, name in names.items()},
        inputs=[expressions[node].source for node in draft.inputs],
        forward=textwrap.indent(_forward(draft, names), "    "),
    )


def _forward(draft: Draft, constants: Mapping[Node, str]) -> str:
    """The graph's code under neutral names, since the user's tell of their model."""
    graph = Graph()
    copies = {node: graph.placeholder(f"x{place}") for place, node in enumerate(draft.inputs)}
    copies |= {node: graph.get_attr(name) for node, name in constants.items()}
    for node in draft.operations:
        if node.target is not ASSERT_METADATA:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
    graph.output(torch.fx.map_arg(draft.output.args[0], copies.__getitem__))
    return re.sub(r";  [\w =]+ = None$", "", graph.python_code("self").src.strip(), flags=re.M)
