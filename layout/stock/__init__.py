"""A model of ExecuTorch's own LayoutTransform, and the rules that it assumes."""
