"""Examine the toolchain by using it."""
