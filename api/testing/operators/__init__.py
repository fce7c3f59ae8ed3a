"""The operators that models are drawn from, one file for each subject."""

# Failures shrink towards the table's first entries, so the plainest subject comes first.
from fxmend.testing.operators import (  # noqa: F401
    activations,
    arithmetic,
    indexing,
    matrices,
    norms,
    reductions,
    resampling,
    shapes,
    windows,
    writes,
)
from fxmend.testing.operators.table import TABLE, Operator

__all__ = ["TABLE", "Operator"]
