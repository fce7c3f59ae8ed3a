"""Find ExecuTorch and QNN, and say why they are unfit."""
