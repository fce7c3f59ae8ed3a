"""Check a command's files before the long work, and tell what a file holds without torch."""

from __future__ import annotations

import zipfile
from collections.abc import Iterable
from enum import Enum
from pathlib import Path, PurePosixPath

from fxmend.diagnostics import InputError
from fxmend.diagnostics.files import check_writable


class Kind(Enum):
    """What a file holds, in the words of a message."""

    PT2 = "an exported program"
    PTE = "an ExecuTorch program"
    TORCHSCRIPT = "a TorchScript model"
    TORCH_SAVE = "a state dict or other object from torch.save"
    SAFETENSORS = "a state dict in safetensors form"
    ONNX = "an ONNX model"
    NUMPY = "NumPy data"
    EMPTY = "empty"
    CUT_SHORT = "a truncated or damaged archive"
    UNKNOWN = "of a kind that fxmend does not know"


# In this order: a TorchScript archive has a data.pkl too.
_BY_MEMBER = {
    "archive_format": Kind.PT2,
    "serialized_exported_program.json": Kind.PT2,
    "constants.pkl": Kind.TORCHSCRIPT,
    "data.pkl": Kind.TORCH_SAVE,
}
_BY_SUFFIX = {".onnx": Kind.ONNX, ".safetensors": Kind.SAFETENSORS}


def kind_of(path: Path) -> Kind:
    try:
        with path.open("rb") as file:
            head = file.read(8)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if not head:
        return Kind.EMPTY
    if head[4:6] == b"ET":
        return Kind.PTE
    if head.startswith(b"PK"):
        return _kind_of_archive(path)
    if head.startswith(b"\x93NUMPY"):
        return Kind.NUMPY
    is_pickle = head.startswith(b"\x80\x02")  # torch.save before it wrote archives
    return _BY_SUFFIX.get(path.suffix.lower(), Kind.TORCH_SAVE if is_pickle else Kind.UNKNOWN)


def _kind_of_archive(path: Path) -> Kind:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {PurePosixPath(name).name for name in archive.namelist()}
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return Kind.CUT_SHORT
    if all(name.endswith(".npy") for name in members):
        return Kind.NUMPY
    return next((kind for name, kind in _BY_MEMBER.items() if name in members), Kind.UNKNOWN)


def holds_tensors(path: Path) -> bool:
    return not path.is_dir() and kind_of(path) in (Kind.TORCH_SAVE, Kind.NUMPY)


def check_tensor_file(path: Path) -> None:
    if path.is_dir():
        raise InputError(
            f"{path} is a folder, which only a model named as hf:NAME or timm:NAME can read. Save"
            " tensors with torch.save, numpy.save or numpy.savez."
        )
    if (kind := kind_of(path)) not in (Kind.TORCH_SAVE, Kind.NUMPY):
        raise InputError(
            f"{path} is {kind.value}. Save tensors with torch.save, numpy.save or numpy.savez."
        )


def check_outputs(*outputs: Path | None, reads: Iterable[Path | None]) -> None:
    """Each output can be written, and replaces neither an input nor another output."""
    taken = list(filter(None, reads))
    for path in filter(None, outputs):
        check_writable(path)
        if any(_is_same_file(path, other) for other in taken):
            raise InputError(f"Cannot write {path}: this call also uses it. Choose another path.")
        taken.append(path)


def runners(device: str | None, runner: Path | None) -> list[Path]:
    """The binaries that `--device` and `--runner` name."""
    kind, _, path = (device or "").partition(":")
    here = Path(path) if kind == "runner" and path else None
    return [binary.expanduser() for binary in (here, runner) if binary]


def _is_same_file(first: Path, second: Path) -> bool:
    """Two spellings may be one file, where the file system ignores case."""
    both_exist = first.exists() and second.exists()
    return first.samefile(second) if both_exist else first.resolve() == second.resolve()
