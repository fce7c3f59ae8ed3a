"""Objects to and from a worker. They are streamed, so that a large program is never copied."""

from __future__ import annotations

import pickle
import socket
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor


def send(connection: Connection, value: Any, seconds: float | None = None) -> None:
    """A write that stalls for `seconds` raises `TimeoutError`."""
    with socket_of(connection, seconds) as channel, channel.makefile("wb") as file:
        _Pickler(file, protocol=5).dump(value)


def receive(connection: Connection, seconds: float | None = None) -> Any:
    with socket_of(connection, seconds) as channel, channel.makefile("rb") as file:
        try:
            return pickle.load(file)
        except pickle.UnpicklingError as error:  # the other end died in the middle
            raise EOFError from error


def socket_of(connection: Connection, seconds: float | None = None) -> socket.socket:
    """With a time limit of its own, whatever `socket.setdefaulttimeout` says."""
    twin = socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
    twin.settimeout(seconds and min(seconds, 1e9))
    return twin


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch's own way saves all of a view's storage, and cannot load `uint16`."""
        if type(value) is not Tensor or not value.numel():
            return NotImplemented
        dense = value.detach().clone().resolve_conj()
        data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data
        return _tensor, (pickle.PickleBuffer(data), dense.dtype, dense.shape, dense.stride())


def _tensor(data: bytearray, dtype: torch.dtype, shape: Any, strides: Any) -> Tensor:
    return torch.frombuffer(data, dtype=dtype).clone().as_strided(shape, strides)
