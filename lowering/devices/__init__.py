"""Execute programs with one of ExecuTorch's runners, on this machine or on a phone."""
