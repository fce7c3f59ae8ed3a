"""Find the nodes behind a failure that no rule foresaw, and mend them with the least loss."""
