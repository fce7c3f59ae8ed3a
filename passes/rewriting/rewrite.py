"""What a fix returns: a plan to replace a node, or the reason why there is none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

# A broadcast of a constant to more elements than this is left to the backend.
SMALL_CONSTANT = 2**16


class Declined(Exception):
    """A rewrite cannot be made. The message says why, and the graph is as it was."""


class Rewrite:
    """A plan to replace a node by `function(*args, **kwargs)`.

    `splice.apply` carries it out. Nodes among the arguments reach the function as tensors. They may
    lie any distance upstream, and then the whole region between them and the node is replaced. What
    the function computes from constants alone becomes a stored constant.
    """

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.function, self.arguments = function, (args, kwargs)
        self.node: Node | None = None
        self.decompositions: dict[Any, Callable[..., Any]] | None = None
        self.shares = self.folds = self.encodes = True
        self.selects = False

    @property
    def operands(self) -> list[Node | Tensor]:
        found: list[Any] = []
        map_aggregate(self.arguments, found.append)
        return list(dict.fromkeys(a for a in found if isinstance(a, Node | Tensor)))

    def at(self, node: Node) -> Rewrite:
        """Replace `node`, not the node that was checked."""
        self.node = node
        return self

    def unshared(self) -> Rewrite:
        """Keep the new constants apart from equal ones."""
        self.shares = False
        return self

    def unfolded(self) -> Rewrite:
        """Leave in the graph what it computes from constants, such as a weight's dequantize."""
        self.folds = False
        return self

    def in_float(self) -> Rewrite:
        """Leave the new tensors unquantized, even between q/dq pairs."""
        self.encodes = False
        return self

    def selecting(self) -> Rewrite:
        """The function gives values and a mask. The node's length, which depends on the data, is
        that of the values which the mask picks."""
        self.selects = True
        return self

    def decomposed(self, table: dict[Any, Callable[..., Any]]) -> Rewrite:
        """Trace below autograd, through these decompositions."""
        self.decompositions = table
        return self
