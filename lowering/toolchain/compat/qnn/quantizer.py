"""Keep QNN's quantizer from recomposing products into Hadamard transforms."""

from __future__ import annotations

from typing import Any
from unittest import mock

from executorch.backends.qualcomm._passes import RecomposeHadamard
from torch.fx.passes.infra.pass_base import PassResult


def without_hadamard() -> Any:
    """While open, the pass does nothing. It takes any positive 1x1 weight for such a matrix."""
    return mock.patch.object(RecomposeHadamard, "call", lambda _, module: PassResult(module, False))
