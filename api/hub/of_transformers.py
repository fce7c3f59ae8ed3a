"""A checkpoint of transformers. No code from its repository is run."""

from __future__ import annotations

import inspect
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from fxmend.diagnostics import InputError
from fxmend.hub.checkpoint import COSINE, SAME_CLASS, Checkpoint, Shape, images_at
from fxmend.hub.media import Images, Sounds, Texts
from fxmend.language.tokenizer import files_of

_TOKENS_STEP, _MOST_TOKENS, _MOST_SECONDS = 16, 512, 30
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def load(name: str) -> Checkpoint:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
    if config.model_type == "timm_wrapper":
        kind = transformers.AutoModelForImageClassification
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    takes = inspect.signature(model.forward).parameters
    if "input_ids" in takes and takes.keys() & {"pixel_values", "input_features"}:
        raise InputError(
            f"{name} takes text together with images or sound. Give a function that returns the"
            " part to lower and its inputs, as file.py:name."
        )
    loaders = {"input_ids": _for_texts, "pixel_values": _for_images}
    loaders |= dict.fromkeys(("input_values", "input_features"), _for_sounds)
    if model.main_input_name not in loaders:
        raise InputError(
            f"{name} takes {model.main_input_name}, which is no text, image or sound. Give a"
            " function that returns the model and its inputs, as file.py:name."
        )
    return loaders[model.main_input_name](name, model)


class _Task(nn.Module):
    """Gives the outputs of a model's head by name, and its hidden states only if it has none."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, False

    def outputs(self, **inputs: Tensor | None) -> dict[str, Tensor]:
        given = self.model(**{name: x for name, x in inputs.items() if x is not None})
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        of_head = {name: x for name, x in tensors.items() if "logits" in name or "pred" in name}
        return of_head or tensors


class _OfTexts(_Task):
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> dict[str, Tensor]:
        return self.outputs(
            input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids
        )


class _SentenceEmbedding(_Task):
    """Pools the tokens as the checkpoint's modules for sentence-transformers do."""

    def __init__(self, model: nn.Module, by_mean: bool, normalizes: bool) -> None:
        super().__init__(model)
        self.by_mean, self.normalizes = by_mean, normalizes

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        tokens = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask[..., None].float()
        pooled = (tokens * mask).sum(1) / mask.sum(1) if self.by_mean else tokens[:, 0]
        return {"sentence_embedding": F.normalize(pooled) if self.normalizes else pooled}


class _OfImages(_Task):
    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        return self.outputs(pixel_values=pixel_values)


class _OfWaves(_Task):
    def forward(self, input_values: Tensor) -> dict[str, Tensor]:
        return self.outputs(input_values=input_values)


class _OfSpectra(_Task):
    def forward(self, input_features: Tensor) -> dict[str, Tensor]:
        return self.outputs(input_features=input_features)


def _checkpoint(name: str, model: Any, task: _Task, *parts: Any, files: Any) -> Checkpoint:
    medium, prepare = parts
    is_classifier = "For" in type(model).__name__ and getattr(model.config, "num_labels", 2) > 1
    measure = SAME_CLASS if is_classifier else COSINE
    if model.can_generate():
        return Checkpoint(model, medium, prepare, measure, files, _tokenizer(name))
    return Checkpoint(task, medium, prepare, measure, files)


def _tokenizer(name: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def _for_texts(name: str, model: Any) -> Checkpoint:
    tokenizer, task = _tokenizer(name), _sentence_embedding(name, model) or _OfTexts(model)
    takes = [inspect.signature(each.forward).parameters for each in (task, model)]
    most = min(tokenizer.model_max_length, _MOST_TOKENS)
    most = min(most, getattr(model.config, "max_position_embeddings", None) or most)

    def prepare(texts: Sequence[str], shape: Shape | None) -> list[tuple[Tensor, ...]]:
        pairs = [text.split("\t", 1) for text in texts]
        longest = max(len(tokenizer(*pair, verbose=False).input_ids) for pair in pairs)
        length = shape[-1] if shape else min(most, math.ceil(longest / _TOKENS_STEP) * _TOKENS_STEP)
        options = {"padding": "max_length", "truncation": True, "max_length": length}
        encoded = (tokenizer(*pair, return_tensors="pt", **options) for pair in pairs)
        return [
            tuple(each[key] for key in _TEXT_INPUTS if all(key in t for t in (each, *takes)))
            for each in encoded
        ]

    return _checkpoint(name, model, task, Texts(), prepare, files=files_of(tokenizer))


def _sentence_embedding(name: str, model: Any) -> _SentenceEmbedding | None:
    def document(file: str) -> Any:
        return json.loads(Path(transformers.utils.cached_file(name, file)).read_text("utf-8"))

    try:
        steps = {step["type"].rpartition(".")[2]: step["path"] for step in document("modules.json")}
    except OSError:
        return None
    if "Pooling" not in steps or not steps.keys() <= {"Transformer", "Pooling", "Normalize"}:
        return None
    pooling = document(f"{steps['Pooling']}/config.json")
    modes = {key for key, on in pooling.items() if key.startswith("pooling_mode_") and on}
    if modes not in ({"pooling_mode_mean_tokens"}, {"pooling_mode_cls_token"}):
        return None
    return _SentenceEmbedding(model, "pooling_mode_mean_tokens" in modes, "Normalize" in steps)


def _for_images(name: str, model: Any) -> Checkpoint:
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)

    def processed(image: Any) -> Tensor:
        return processor(images=image, return_tensors="pt").pixel_values

    def prepare(images: Sequence[Any], shape: Shape | None) -> list[tuple[Tensor, ...]]:
        square = processed(images[0].resize((256, 256)))
        return images_at(list(map(processed, images)), shape or square.shape)

    files = {"preprocessor_config.json": processor.to_json_string()}
    return _checkpoint(name, model, _OfImages(model), Images(), prepare, files=files)


def _for_sounds(name: str, model: Any) -> Checkpoint:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
    rate, key = extractor.sampling_rate, model.main_input_name

    def prepare(waves: Sequence[Any], shape: Shape | None) -> list[tuple[Tensor, ...]]:
        seconds = min(_MOST_SECONDS, math.ceil(max(map(len, waves)) / rate))
        length = shape[-1] if shape and len(shape) == 2 else seconds * rate
        padded = (np.pad(wave[:length], (0, max(0, length - len(wave)))) for wave in waves)
        made = (extractor(wave, sampling_rate=rate, return_tensors="pt") for wave in padded)
        return [(each[key].float(),) for each in made]

    task = _OfWaves(model) if key == "input_values" else _OfSpectra(model)
    files = {"preprocessor_config.json": extractor.to_json_string()}
    return _checkpoint(name, model, task, Sounds(rate), prepare, files=files)
