"""ExecuTorch's portable kernels, with no delegate."""

from fxmend.lowering.backends.backend import Backend

BACKEND = Backend()
