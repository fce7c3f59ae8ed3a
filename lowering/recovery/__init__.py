"""Find the nodes behind a failure that no rule foresaw, and fix them with the least loss."""
