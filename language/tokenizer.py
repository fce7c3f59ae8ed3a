"""Find a model's tokenizer, and write the files that an app needs of it."""

from __future__ import annotations

import json
from typing import Any

from fxmend.diagnostics import InputError


def tokenizer_of(model: Any, downloads: bool) -> Any:
    """Load the tokenizer of the checkpoint that the model came from, if it has one."""
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    if not (name := getattr(model, "name_or_path", "")):
        return None
    try:
        # Given a folder without this file, AutoTokenizer makes an empty tokenizer.
        cached_file(name, "tokenizer_config.json", local_files_only=not downloads)
        return AutoTokenizer.from_pretrained(name, local_files_only=not downloads)
    except Exception:
        return None


def encode(tokenizer: Any, text: str) -> list[int]:
    if tokenizer is None:
        raise InputError(
            "A sample is text, and the model has no tokenizer. Give tokenizer=, or token ids."
        )
    encoded = _text_part(tokenizer).encode(text)
    return list(getattr(encoded, "ids", encoded))


def files_of(tokenizer: Any) -> dict[str, str]:
    """Give the contents of the files that an app needs, by their names in a checkpoint."""
    text, files = _text_part(tokenizer), {}
    if hasattr(backend := getattr(text, "backend_tokenizer", text), "to_str"):
        # The tokenizer remembers the padding and truncation of its last call.
        document = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
        files["tokenizer.json"] = json.dumps(document, ensure_ascii=False)
    if isinstance(template := getattr(text, "chat_template", None), str):
        files["chat_template.jinja"] = template
    if hasattr(tokenizer, "feature_extractor"):
        files["preprocessor_config.json"] = tokenizer.feature_extractor.to_json_string()
    return files


def _text_part(tokenizer: Any) -> Any:
    """A processor holds a tokenizer beside its feature extractor."""
    return getattr(tokenizer, "tokenizer", tokenizer)
