"""Read a `.pte` file."""
