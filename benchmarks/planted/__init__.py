"""The bugs that benchmarks/planted_bugs.py searches for."""
