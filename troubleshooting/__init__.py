"""Find out why a toolchain, a model or a program that fxmend did not make goes wrong."""
