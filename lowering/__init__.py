"""Lower, execute and compare in a worker process, and recover from what no rule foresaw."""

from fxmend.lowering.lowered import Lowered, run_program

__all__ = ["Lowered", "run_program"]
