"""One module or folder for each backend, and every patch of ExecuTorch."""
