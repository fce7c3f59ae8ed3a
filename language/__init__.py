"""Turn a model of transformers into the program that one of ExecuTorch's runners calls."""

from fxmend.language.model import LanguageModel

__all__ = ["LanguageModel"]
