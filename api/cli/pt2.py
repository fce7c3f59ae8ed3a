"""Load and save a `.pt2`. A fresh process lacks the operators and classes that it names."""

from __future__ import annotations

import contextlib
import importlib
import io
import json
import logging
import operator
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from fxmend.diagnostics import FxmendError, InputError
from fxmend.diagnostics.errors import summarize
from fxmend.diagnostics.files import write_whole

_REGISTERED_BY = {
    "quantized_decomposed": "fxmend.passes.graph.qdq",
    "torchao": "torchao.quantization",
    "torchvision": "torchvision",
}
_WAY_OUT = "give file.py:name, a function that {} and returns torch.export.load(...)."


def load_pt2(path: Path) -> ExportedProgram:
    try:
        for graph in _serialized_graphs(path):
            _register_operators(graph, path)
            for call in json.loads(graph)["graph_module"]["module_call_graph"]:
                if call["signature"]:
                    _register_containers(json.loads(call["signature"]["out_spec"])[1])
        with _first_error_raised(), path.open("rb") as file:
            return torch.export.load(file)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot load {path} with torch {torch.__version__}: {summarize(error)}\n"
            "Export it again with this torch. If it needs classes of your own, "
            + _WAY_OUT.format("registers them")
        ) from error


def save_pt2(program: ExportedProgram, path: Path) -> None:
    buffer = io.BytesIO()
    try:
        torch.export.save(program, buffer)
    except Exception as error:
        raise FxmendError(
            f"torch.export.save refuses the program: {summarize(error)}\n"
            "Call fxmend.repair in your export script, or use `fxmend lower`."
        ) from error
    write_whole(path, buffer.getvalue())


def _serialized_graphs(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if re.search(r"(^|/)models/[^/]+\.json$", n)]
        return [archive.read(name).decode() for name in names]


def _register_operators(graph: str, path: Path) -> None:
    for name in sorted(set(re.findall(r'"target":\s*"torch\.ops\.([\w.]+)"', graph))):
        namespace = name.partition(".")[0]
        if namespace in _REGISTERED_BY:
            importlib.import_module(_REGISTERED_BY[namespace])
        try:
            operator.attrgetter(name)(torch.ops)
        except AttributeError:
            raise InputError(
                f"{path} uses the operator {name}, which torch {torch.__version__} does not have. "
                "For a custom operator, " + _WAY_OUT.format("imports its library")
            ) from None


@dataclass
class _Container:
    """Stands in for a class of outputs. It keeps the class's name and fields for the next save."""

    children: list[Any]
    context: Any


def _register_containers(spec: dict[str, Any]) -> None:
    name = spec["type"]
    if name is not None and name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
        stand_in = type(name.rpartition(".")[2], (_Container,), {})
        pytree.register_pytree_node(
            stand_in,
            lambda held: (held.children, held.context),
            lambda children, context: stand_in(list(children), context),
            serialized_type_name=name,
            to_dumpable_context=lambda context: context,
            from_dumpable_context=lambda context: context,
            flatten_with_keys_fn=lambda held: (
                [(pytree.SequenceKey(i), child) for i, child in enumerate(held.children)],
                held.context,
            ),
        )
    for child in spec["children_spec"]:
        _register_containers(child)


@contextlib.contextmanager
def _first_error_raised() -> Iterator[None]:
    """torch logs the real error with its traceback, tries an old format, and raises a vague one."""
    logged: list[BaseException] = []

    def withhold(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            logged.append(record.exc_info[1])
        return not record.exc_info

    torch_log = logging.getLogger("torch.export")
    torch_log.addFilter(withhold)
    try:
        yield
    except RuntimeError as error:
        raise (logged or [error])[0] from None
    finally:
        torch_log.removeFilter(withhold)
