"""Call the function that `file.py:name` or `package.module:name` names."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from fxmend.diagnostics import InputError
from fxmend.diagnostics.errors import summarize
from fxmend.diagnostics.wording import short_path


def call_factory(module: ModuleType, origin: Path | str, name: str) -> object:
    factory = function_of(module, origin, name, "returns (module, inputs)")
    with _users_code(f"{origin}:{name}()", getattr(module, "__file__", None) or origin):
        return factory()


def function_of(module: ModuleType, origin: Path | str, name: str, job: str) -> Any:
    function = getattr(module, name, None)
    if inspect.isroutine(function) or (callable(function) and not hasattr(function, "forward")):
        return function
    functions = inspect.getmembers(module, inspect.isfunction)
    own = [key for key, f in functions if f.__module__ == module.__name__ and key[0] != "_"]
    raise InputError(
        f"{origin} has no function {name!r}. Name one that {job}"
        + (f", such as one of: {', '.join(own[:20])}." if own else ".")
    )


def imported(origin: Path | str) -> ModuleType:
    with _users_code(f"Importing {origin}", origin):
        return _import_file(origin) if isinstance(origin, Path) else _import_name(origin)


def _import_name(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` does
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    sys.path.insert(0, str(path.parent))  # as `python file.py` does, for its neighbours
    # A file called random.py must not replace the module that torch already uses.
    name = f"{path.stem}_model" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _users_code(what: str, file: Path | str) -> Iterator[None]:
    # A script that parses its arguments on import would otherwise read fxmend's.
    arguments, sys.argv = sys.argv, [str(file)]
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename) == Path(file).resolve()]
        place = f" at {short_path(own[-1].filename)}:{own[-1].lineno}" if own else ""
        raise InputError(
            f"{what} raised {summarize(error)}{place}\nMend that first; -v shows the calls."
        ) from error
    finally:
        sys.argv = arguments
