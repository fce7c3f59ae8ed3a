"""What is delegated and why not, and marks that pin nodes to the CPU."""

from fxmend.partition.rules import Delegation

__all__ = ["Delegation"]
