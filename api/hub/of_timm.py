"""A checkpoint of timm."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
from torch import Tensor

from fxmend.hub.checkpoint import COSINE, SAME_CLASS, Checkpoint, Shape, images_at
from fxmend.hub.media import Images


def load(name: str) -> Checkpoint:
    """`name` is one of timm's own, a repository on the hub, or a folder."""
    source = "local-dir:" if Path(name).is_dir() else "hf-hub:" if "/" in name else ""
    model: Any = timm.create_model(
        name if ":" in name else source + name, pretrained=True, exportable=True
    ).eval()
    config = timm.data.resolve_model_data_config(model)

    def prepare(images: Sequence[Any], shape: Shape | None) -> list[tuple[Tensor, ...]]:
        size = {"input_size": tuple(shape[1:])} if shape else {}
        transform = timm.data.create_transform(**config | size)
        return images_at([transform(image)[None] for image in images], shape)

    measure = SAME_CLASS if model.num_classes > 1 else COSINE
    companions = {"preprocessor_config.json": json.dumps(config, indent=2)}
    return Checkpoint(model, Images(), prepare, measure, companions)
