"""Turn the name of a checkpoint and files of media into the arguments of a call."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.utils._pytree import tree_leaves

from fxmend.diagnostics import FxmendError, InputError, Target, ToolchainError
from fxmend.diagnostics.errors import summarize
from fxmend.hub.checkpoint import Checkpoint, Shape
from fxmend.hub.media import Sounds, Texts
from fxmend.language import LanguageModel
from fxmend.passes.graph.datasets import items_of
from fxmend.passes.graph.tensors import describe
from fxmend.runtime import read_pte

SAMPLES = ("calibration", "validation", "samples")
_LIBRARIES = {"hf": "of_transformers", "timm": "of_timm"}
_MOST_SAMPLES, _CACHE_LENGTH = 256, 256


@dataclass
class Resolved:
    """The `arguments` of a call, with the checkpoint's module and tensors in them."""

    name: str
    arguments: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    calls: dict[str, list[Any]] = field(default_factory=dict)
    """The calls that were made of media, by the argument that holds them."""

    def __post_init__(self) -> None:
        library, _, name = self.name.partition(":")
        if not name:
            raise InputError(f"{self.name} names no model. Give one, as in timm:resnet18.a1_in1k.")
        with _reading(f"Cannot load {self.name}"):
            module = importlib.import_module(f"{__package__}.{_LIBRARIES[library]}")
            self.checkpoint: Checkpoint = module.load(name)
        given = [key for key in SAMPLES if self.arguments.get(key) is not None]
        sorted_out = {key: self._sorted_out(self.arguments[key], key) for key in given}
        media = {key: each for key, (each, _) in sorted_out.items()}
        others = {key: each for key, (_, each) in sorted_out.items()}
        if self.checkpoint.generate_with:
            self._as_language_model(media, others)
        else:
            self._as_module(media, others)

    def _sorted_out(self, data: Any, kind: str) -> tuple[list[Any], list[Any]]:
        """Give the decoded texts, images or sounds of some data, and its other items."""
        medium, items = self.checkpoint.medium, list[Any]()
        listed = [Path(data)] if isinstance(data, str | os.PathLike) else items_of(data, kind)
        for item in listed:
            with _reading(f"Cannot read {medium.plural} from {item}"):
                items += medium.read(Path(item)) if isinstance(item, os.PathLike) else [item]
        if not items:
            raise InputError(f"The {kind} data is empty. Give at least one sample.")
        if (count := len(items)) > _MOST_SAMPLES:
            items = [items[at * count // _MOST_SAMPLES] for at in range(_MOST_SAMPLES)]
            self.notes.append(
                f"Of {count:,} items for {kind}, {len(items)} evenly spread are used."
            )
        media, others = [], []
        for item in items:
            with _reading(f"Cannot read {medium.plural} from {item}"):
                # A data set gives its label after the input.
                first = item[0] if isinstance(item, tuple) and item else item
                decoded = medium.decoded(first)
            media += [] if decoded is None else [decoded]
            others += [item] if decoded is None else []
        return media, others

    def _as_module(self, media: dict[str, list[Any]], others: dict[str, list[Any]]) -> None:
        checkpoint, arguments = self.checkpoint, self.arguments
        own = [item for items in media.values() for item in items]
        with _reading(f"The processor of {self.name} fails"):
            calls = checkpoint.prepare(own or checkpoint.medium.stand_ins(), self._shape())
        arguments["model"], rest = checkpoint.module, iter(calls)
        for key, items in media.items():
            self.calls[key] = [next(rest) for _ in items]
            arguments[key] = self.calls[key] + others[key]
        if arguments["inputs"] is None:
            arguments["inputs"] = calls[0]
        if not media:
            arguments["samples" if "samples" in arguments else "calibration"] = calls
            self.notes.append(self._without_samples(len(calls)))
        shapes = describe(arguments["inputs"])
        self.notes.append(f"{self.name} takes {shapes}, as its processor makes them.")

    def _as_language_model(self, media: dict[str, list[Any]], others: dict[str, list[Any]]) -> None:
        checkpoint, model = self.checkpoint, self.checkpoint.module
        samples = [item for items in media.values() for item in items]
        rest = [tree_leaves(item)[0] for items in others.values() for item in items]
        config: Any = model.config
        if not media and config.is_encoder_decoder:
            samples = checkpoint.medium.stand_ins()
            self.notes.append(self._without_samples(len(samples)))
        if samples and not isinstance(checkpoint.medium, Texts):
            samples = [features for (features,) in checkpoint.prepare(samples, None)]
        text = config.get_text_config(decoder=True)
        positions = (
            getattr(text, f"max_{k}", None) for k in ("target_positions", "position_embeddings")
        )
        length = min(_CACHE_LENGTH, next(filter(None, positions), _CACHE_LENGTH))
        tokenizer = checkpoint.generate_with
        language = LanguageModel(model, [*samples, *rest] or None, length, tokenizer=tokenizer)
        self.arguments |= {"model": language, **dict.fromkeys(media)}

    def _shape(self) -> Shape | None:
        """That of the first input, where the user or the program to verify has set it."""
        if self.arguments["inputs"] is not None:
            return getattr(tree_leaves(self.arguments["inputs"])[0], "shape", None)
        if (program := self.arguments.get("program")) is None:
            return None
        return next((value.shape for value in read_pte(program).methods[0].inputs), None)

    def _without_samples(self, count: int) -> str:
        """Give the note on the stand-ins, which must be real ones where they set ranges."""
        medium, target = self.checkpoint.medium, self.arguments.get("target")
        numbers = Target.parse(target).numbers if target else None
        if isinstance(medium, Sounds) and numbers and numbers.quantized and not numbers.dynamic:
            raise InputError(
                f"{target} takes its ranges from samples, and fxmend has no real sounds of its own."
                " Give a folder of some as calibration."
            )
        return (
            f"No samples were given, so {count} of fxmend's own {medium.plural} stood in. Yours may"
            " reach other values: give some as calibration."
        )


@contextlib.contextmanager
def _reading(problem: str) -> Iterator[None]:
    try:
        yield
    except FxmendError:
        raise
    except ImportError as error:
        raise ToolchainError(f"{problem}: {summarize(error)}\nInstall fxmend[hub].") from error
    except Exception as error:
        raise InputError(f"{problem}: {summarize(error)}") from error
