"""FoldQDQ: its preconditions, and the plan that it makes."""
