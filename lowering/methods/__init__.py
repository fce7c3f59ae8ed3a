"""Programs of several methods: shared state, buckets, and the file that holds them all."""
