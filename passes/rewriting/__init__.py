"""Replace a node in one transaction."""
