"""The public surface as plain data. `python surface.py FILE` records it for a release."""

import dataclasses
import enum
import importlib
import inspect
import json
import sys
from pathlib import Path

import typer.main
from pydantic import BaseModel

from fxmend.cli import app

LAYERS = ("diagnostics", "passes", "layout", "partition", "runtime", "lowering", "testing")
MODULES = ("fxmend", *(f"fxmend.{layer}" for layer in LAYERS))


def parameters(function):
    """Each parameter as [name, kind, default], where a required one has None for its default."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _shown(p.default)]
        for p in inspect.signature(function).parameters.values()
        if not p.name.startswith("_")
    ]


def _shown(default):
    is_plain = isinstance(default, str | int | float | None) or default == ()
    return repr(default) if is_plain else "..."


def members(kind):
    """The public members that fxmend gave a class: a method's parameters, else None."""
    found = {}
    for owner in reversed(kind.__mro__):
        for name, member in vars(owner).items() if owner.__module__.startswith("fxmend") else ():
            if not name.startswith(("_", "model_")) or name in ("__call__", "__getitem__"):
                is_method = inspect.isfunction(getattr(member, "__func__", member))
                found[name] = parameters(getattr(kind, name)) if is_method else None
    if issubclass(kind, BaseModel):
        found |= dict.fromkeys(kind.model_fields)
    elif dataclasses.is_dataclass(kind):
        found |= {f.name: None for f in dataclasses.fields(kind) if not f.name.startswith("_")}
    return found


def described(thing):
    if not isinstance(thing, type):
        return {"parameters": parameters(thing)}
    if issubclass(thing, enum.Enum):
        return {"values": {member.name: member.value for member in thing}}
    made_by = thing.__init__ if issubclass(thing, Exception) else thing
    return {"parameters": parameters(made_by), "members": members(thing)}


def names():
    modules = map(importlib.import_module, MODULES)
    return {f"{m.__name__}.{n}": described(getattr(m, n)) for m in modules for n in m.__all__}


def commands():
    root = typer.main.get_command(app)
    return {
        name: {
            flag: {"required": parameter.required, "default": _shown(parameter.default)}
            for parameter in command.params
            for flag in (*parameter.opts, *parameter.secondary_opts)
        }
        for name, command in {"": root, **root.commands}.items()
    }


def codes():
    from fxmend._manual import entries, met_entries

    return {entry.code: entry.effect.value for entry in (*entries(), *met_entries())}


if __name__ == "__main__":
    sections = {"names": names(), "commands": commands(), "codes": codes()}
    bodies = (
        f' "{title}": {{\n'
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in section.items())
        + "\n }"
        for title, section in sections.items()
    )
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(bodies) + "\n}\n")
