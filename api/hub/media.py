"""Texts, images and sounds: read from files, or stand-ins where the user has none."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fxmend.diagnostics import InputError

_PHOTOGRAPHS = ("astronaut", "coffee", "camera", "brick", "rocket", "chelsea", "clock", "coins")
_SENTENCES = """\
Where can I leave my bicycle overnight?
The committee met in Lisbon on 3 March, and put off its decision until the autumn.
Dreadful.
I loved every minute of it, although the seats were hard and the hall was far too cold!
Heat the oil, add two chopped onions, and stir for about ten minutes until they turn golden.
Dr. Okafor said that sales rose by 14% last year, mostly in Canada and Japan.
my phone won't charge and nobody answers my emails
A glacier moves because its own weight deforms the ice at its base. Over centuries it grinds the \
rock below into a wide valley, which often fills with a lake or the sea once the ice has gone.
""".splitlines()


class Medium(Protocol):
    @property
    def plural(self) -> str: ...

    def read(self, path: Path) -> list[Any]:
        """Give what a file or a folder holds. An item may be the path of a file yet to decode."""

    def decoded(self, item: Any) -> Any | None:
        """Give the item as a processor takes it, or None if it is not of this medium."""

    def stand_ins(self) -> list[Any]: ...


class Texts:
    """One on each line of a UTF-8 file. A tab parts the two texts of a pair."""

    plural = "texts"

    def read(self, path: Path) -> list[Any]:
        files = _files_at(path, {".txt", ".tsv"}, self.plural)
        lines = (line for file in files for line in file.read_text("utf-8-sig").splitlines())
        return [line.strip() for line in lines if line.strip()]

    def decoded(self, item: Any) -> Any | None:
        return item if isinstance(item, str) else None

    def stand_ins(self) -> list[Any]:
        return list(_SENTENCES)


class Images:
    plural = "images"

    def read(self, path: Path) -> list[Any]:
        from PIL import Image

        readable = {s for s, kind in Image.registered_extensions().items() if kind in Image.OPEN}
        return list(_files_at(path, readable, self.plural))

    def decoded(self, item: Any) -> Any | None:
        from PIL import Image, ImageOps

        if isinstance(item, str | Path):
            with Image.open(item) as image:
                return self.decoded(image)
        if not isinstance(item, Image.Image):
            return None
        return ImageOps.exif_transpose(item).convert("RGB")

    def stand_ins(self) -> list[Any]:
        """The photographs that come with scikit-image, whole and as a mirrored close-up."""
        from PIL import Image, ImageOps
        from skimage import data

        whole = [Image.fromarray(getattr(data, name)()).convert("RGB") for name in _PHOTOGRAPHS]
        return whole + [ImageOps.mirror(ImageOps.crop(each, min(each.size) // 5)) for each in whole]


@dataclass(frozen=True)
class Sounds:
    """Each becomes one channel at `rate`."""

    rate: int
    plural = "sounds"

    def read(self, path: Path) -> list[Any]:
        import soundfile

        suffixes = {f".{name.lower()}" for name in soundfile.available_formats()}
        return list(_files_at(path, suffixes | {".opus"}, self.plural))

    def decoded(self, item: Any) -> Any | None:
        import soundfile
        from scipy.signal import resample_poly

        if not isinstance(item, str | Path):
            return item if isinstance(item, np.ndarray) and item.ndim == 1 else None
        frames, rate = soundfile.read(item, dtype="float32", always_2d=True)
        return resample_poly(frames.mean(1), self.rate, rate)

    def stand_ins(self) -> list[Any]:
        """Two seconds of a buzz whose pitch and loudness waver, over some noise."""
        draw, times = np.random.default_rng(0), np.arange(2 * self.rate) / self.rate
        sounds = []
        for pitch, pace in draw.uniform((90, 2), (260, 6), (4, 2)):
            buzz = (pitch * (times + 0.02 * np.sin(pace * times))) % 1 - 0.5
            noise = draw.normal(0, 0.01, len(times))
            sounds.append(0.4 * buzz * np.sin(np.pi * pace * times) ** 2 + noise)
        return sounds


def _files_at(path: Path, suffixes: Collection[str], plural: str) -> list[Path]:
    """The file itself, or those of the folder and its subfolders that are not hidden."""
    if not path.exists():
        raise InputError(f"There is no file or folder {path}. Check the path.")
    if not path.is_dir():
        return [path]
    found = [
        file
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in suffixes and file.is_file()
        if not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not found:
        raise InputError(f"The model takes {plural}, and the folder {path} holds none.")
    return found
