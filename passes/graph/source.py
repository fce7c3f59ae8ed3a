"""From a graph node back to the user's own line."""

from __future__ import annotations

import functools
import linecache
import re
import sysconfig
from pathlib import Path

import torch
from torch.fx import Node

from fxmend.diagnostics import Source

TORCH_FOLDER = str(Path(torch.__file__).parent) + "/"
_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)(?:\n {4}(.*))?')
# What torch generates around a branch of `torch.cond`.
_TRACER_WRAPPER = ("<string>", "1", "<lambda>")
_LIBRARIES = ("/site-packages/", "/dist-packages/", sysconfig.get_path("stdlib"), "<eval_with_key>")


def source_of(node: Node) -> Source:
    modules = node.meta.get("nn_module_stack") or {"": ("", "")}
    path, kind = next(reversed(modules.values()))
    return _source(node.meta.get("stack_trace") or "", path, getattr(kind, "__name__", kind))


def module_paths(node: Node) -> list[str]:
    """The paths of all the modules that the node lies in."""
    return [_plain(path) for path, _ in (node.meta.get("nn_module_stack") or {}).values()]


def _plain(path: str) -> str:
    """A strict export spells a module's path from `L['self']`."""
    return path.removeprefix("L['self']").removeprefix(".")


@functools.lru_cache(maxsize=4096)
def _source(trace: str, module: str, module_type: str) -> Source:
    owner = {"module": _plain(module), "module_type": module_type.rpartition(".")[2]}
    frames = [frame for frame in _FRAME.findall(trace) if frame[:3] != _TRACER_WRAPPER]
    if not frames:
        return Source.model_validate(owner)
    # The innermost frame of the user's, else of a library other than torch, else of torch.
    file, line, function, text = min(reversed(frames), key=lambda frame: _distance(frame[0]))
    indented = linecache.getline(file, int(line)).rstrip()
    text = indented if indented.strip() == text.strip() else text
    return Source(file=file, line=int(line), function=function, text=text, **owner)


def _distance(file: str) -> int:
    return any(mark in file for mark in _LIBRARIES) + file.startswith(TORCH_FOLDER)
