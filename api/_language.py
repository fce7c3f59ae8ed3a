from fxmend.language import LanguageModel

__all__ = ["LanguageModel"]
