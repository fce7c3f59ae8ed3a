"""Capture, copy, read and run a graph."""
