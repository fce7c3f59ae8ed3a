"""What one call of a model costs on the target's chip, estimated from its graph."""
