"""Tell the name of a checkpoint from other models, without importing torch."""

from __future__ import annotations

from typing import TypeGuard


def is_checkpoint(model: object) -> TypeGuard[str]:
    return isinstance(model, str) and model.startswith(("hf:", "timm:"))
