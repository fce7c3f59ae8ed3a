"""How much work an operator is."""

from fxmend.passes.graph.work import multiply_adds

__all__ = ["multiply_adds"]
