"""Hold one form of a model against another."""
