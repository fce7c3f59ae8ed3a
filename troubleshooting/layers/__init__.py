"""Compare the tensors inside a program with the model's."""
