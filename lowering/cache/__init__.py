"""Results on disk, keyed by content, so that another process need not compute them again."""
