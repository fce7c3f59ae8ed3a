"""Quantize, compile and execute one draft, through jobs that the worker runs."""
