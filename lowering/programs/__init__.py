"""Finished programs: run the one that `lower` made, or verify one that was made elsewhere."""
