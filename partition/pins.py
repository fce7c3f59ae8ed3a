"""Mark the operators of chosen modules, to keep them on the CPU or out of quantization."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Iterable

from torch.fx import Node

from fxmend.diagnostics import InputError
from fxmend.passes.graph.draft import Draft
from fxmend.passes.graph.marks import Mark
from fxmend.passes.graph.source import module_paths


def mark_modules(drafts: Iterable[Draft], patterns: Iterable[str], mark: Mark, why: str) -> None:
    """`patterns` are module paths as in `named_modules()`, and may hold `*`."""
    inside: dict[str, list[Node]] = {}
    for draft in drafts:
        for node in draft.operations:
            for path in module_paths(node):
                inside.setdefault(path, []).append(node)
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        paths = [path for path in inside if fnmatch.fnmatchcase(path, pattern)]
        if not paths:
            near = difflib.get_close_matches(pattern, inside, n=3)
            hint = f"Did you mean {' or '.join(near)}?" if near else "See model.named_modules()."
            raise InputError(f"No operator belongs to a module {pattern!r}. {hint}")
        for path in paths:
            for node in inside[path]:
                mark.set(node, why)
