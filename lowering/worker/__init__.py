"""The processes in which native code runs, so that the user's own survives a segfault."""
