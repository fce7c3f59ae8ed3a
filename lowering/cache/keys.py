"""All that a lowering depends on beside its options: the model, the toolchain and fxmend's code."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import os
import platform
import sys
from pathlib import Path
from typing import Any

import torch

from fxmend.lowering.cache.digest import NoDigest, digest_of, fields_of
from fxmend.lowering.scenarios.eager import ModelSession
from fxmend.lowering.scenarios.samples import answer_of
from fxmend.lowering.toolchain.find import qnn_libraries
from fxmend.lowering.worker import wire
from fxmend.lowering.worker.shelf import NamingShelf
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.evaluate import is_random
from fxmend.passes.graph.guards import guards_of

_PACKAGES = ("torch", "torchao", "executorch")
# These are often built from source, under a version that does not change with their files.
_WATCHED_PACKAGES = ("torchao", "executorch")


def model_key(draft: Draft) -> Any:
    """Give the graph, the weights and the samples, and what only the module itself shows."""
    model, frozen = draft.model, draft.model.frozen
    try:
        packed = wire.pack(draft, NamingShelf())
    except Exception as error:  # the lowering itself says why it cannot be saved
        raise NoDigest from error
    can_call = model.inputs is not None and not any(map(is_random, draft.operations))
    return (
        packed,
        fields_of(model, "program", "module", "frozen"),
        str(model.program.call_spec),
        list(map(str, guards_of(model.program))),
        frozen and (frozen.attributes, frozen.differs_from_eval),
        answer_of(ModelSession(draft), model.inputs or ()) if can_call else None,
    )


def environment_key() -> Any:
    """Give the toolchain that is installed and chosen, and fxmend's own code."""
    libraries, flatc = qnn_libraries(), os.environ.get("FLATC_EXECUTABLE")
    native = [*(libraries.glob("*.so") if libraries else ()), *torch.ops.loaded_libraries, flatc]
    return _own_code(), _packages(), sorted(_stamp(path) for path in native if path)


@functools.cache
def _own_code() -> str:
    folders = {Path(folder) for folder in sys.modules["fxmend"].__path__}
    files = {
        os.path.relpath(Path(parent, name), folder): Path(parent, name).read_bytes()
        for folder in folders
        for parent, _, names in os.walk(folder, followlinks=True)
        for name in names
        if not parent.endswith("__pycache__")
    }
    return digest_of(sorted(files.items()))


@functools.cache
def _packages() -> str:
    specs = filter(None, map(importlib.util.find_spec, _WATCHED_PACKAGES))
    folders = (Path(folder) for spec in specs for folder in spec.submodule_search_locations or ())
    files = (path for folder in folders for path in folder.rglob("*.[ps][yo]"))
    installed = (each for name in _PACKAGES for each in importlib.metadata.distributions(name=name))
    versions = [(each.name, each.version) for each in installed]
    return digest_of((sys.version, platform.machine(), versions, sorted(map(_stamp, files))))


def _stamp(path: str | Path) -> tuple[str, int, int]:
    status = Path(path).stat() if Path(path).exists() else None
    return str(path), status.st_size if status else 0, status.st_mtime_ns if status else 0
