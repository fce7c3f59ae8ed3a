"""Objects to and from a worker. They are streamed, so that a large program is never copied."""

from __future__ import annotations

import contextlib
import io
import pickle
import pkgutil
import socket
import sys
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from fxmend.passes.checking.planning import Planner
from fxmend.passes.graph.compat import OpOverload, OpOverloadPacket


def send(connection: Connection, value: Any, seconds: float | None = None) -> None:
    """A write that stalls for `seconds` raises `TimeoutError`."""
    with socket_of(connection, seconds) as channel, channel.makefile("wb") as file:
        TensorPickler(file, protocol=5).dump(value)


def receive(connection: Connection, seconds: float | None = None) -> Any:
    with socket_of(connection, seconds) as channel, channel.makefile("rb") as file:
        try:
            return pickle.load(file)
        except pickle.UnpicklingError as error:  # the other end died in the middle
            raise EOFError from error


def pickled(value: Any) -> bytes:
    """Pickle a value that has no cycles, to the same bytes whichever of its parts are shared."""
    with io.BytesIO() as file:
        pickler = TensorPickler(file, protocol=5)
        pickler.fast = True
        pickler.dump(value)
        return file.getvalue()


def socket_of(connection: Connection, seconds: float | None = None) -> socket.socket:
    """With a time limit of its own, whatever `socket.setdefaulttimeout` says."""
    duplicate = socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
    duplicate.settimeout(seconds and min(seconds, 1e9))
    return duplicate


class TensorPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Planner):
            return pickle.loads, (_with_its_code(value),)
        # pickle would name it through any module that has imported torch, such as the user's.
        if isinstance(value, torch.memory_format):
            return pkgutil.resolve_name, (str(value),)
        # torch's own way saves all of a view's storage, and cannot load `uint16`.
        if type(value) is not Tensor or not value.numel():
            return NotImplemented
        dense = value.detach().clone().resolve_conj()
        data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data
        return _tensor, (pickle.PickleBuffer(data), dense.dtype, dense.shape, dense.stride())


class _CodePickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, OpOverload | OpOverloadPacket):
            return pkgutil.resolve_name, (f"torch:ops.{value}",)
        return super().reducer_override(value)


def _with_its_code(planner: Planner) -> bytes:
    """Pickle a pass with the user's own classes in it, which a worker may be unable to import."""
    names = {type(each).__module__ for each in (planner, *planner.own_preconditions)}
    names -= cloudpickle.list_registry_pickle_by_value()
    with io.BytesIO() as file, contextlib.ExitStack() as stack:
        for name in (n for n in names if n in sys.modules and not n.startswith("fxmend.")):
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        _CodePickler(file).dump(planner.model_copy(update={"preconditions": ()}))
        return file.getvalue()


def _tensor(data: bytearray, dtype: torch.dtype, shape: Any, strides: Any) -> Tensor:
    return torch.frombuffer(data, dtype=dtype).clone().as_strided(shape, strides)
