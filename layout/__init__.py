"""Which operators care about layout, and the cheapest layout for the others."""

from fxmend.layout.plan import LayoutPlan
from fxmend.layout.transform import LayoutTransform

__all__ = ["LayoutPlan", "LayoutTransform"]
