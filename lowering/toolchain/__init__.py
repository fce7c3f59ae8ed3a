"""Find ExecuTorch and QNN, probe what they allow, and say why they are unfit."""
