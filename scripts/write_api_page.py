"""Write docs/api.md from the signatures and docstrings of the public names."""

import ast
import importlib
import inspect
import itertools
import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = ("fxmend", "fxmend.passes", "fxmend.layout", "fxmend.runtime", "fxmend.testing")
HEAD = """# API reference

`python scripts/write_api_page.py` makes this page from the docstrings.
[Export scripts](export-scripts.md) shows the calls at work.

| module | names |
|---|---|
"""


def definition(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(thing)))).body[0]


def signature(function):
    """The signature as the source has it, with one parameter a line where it is long."""
    text = re.sub(r"^(self|cls)(, /)?(, )?", "", ast.unparse(function.args))
    returns = f" -> {ast.unparse(function.returns)}" if function.returns else ""
    parameters = [
        re.sub(r"(: [^=]+)=", r"\1 = ", each)
        for each in re.split(r", (?=\*|\w+:)(?![^\[(]*[\])])", text)
    ]
    line = f"{function.name}({', '.join(parameters)}){returns}"
    lines = "".join(f"    {each},\n" for each in parameters)
    return line if len(line) <= 100 else f"{function.name}(\n{lines}){returns}"


def prose(node):
    """The docstring, with the items under "Args:" and "Raises:" as Markdown lists."""
    text = re.sub(r"\n {8}", " ", ast.get_docstring(node) or "")
    text = re.sub(r"^(Args|Raises|Returns):$", r"**\1**\n", text, flags=re.M)
    return re.sub(r"^ {4}(\w+): ", r"- `\1`: ", text, flags=re.M)


def members(kind):
    """The public fields, properties and methods that fxmend gave a class, with their docstrings."""
    owners = [owner for owner in reversed(kind.__mro__) if owner.__module__.startswith("fxmend")]
    found = {}
    for body in (definition(owner).body for owner in owners):
        for node, after in itertools.pairwise([*body, None]):
            match node, after:
                case ast.FunctionDef(name=name, decorator_list=decorators), _:
                    is_property = any("property" in ast.unparse(each) for each in decorators)
                    shown = f"{name}: {ast.unparse(node.returns)}" if is_property else None
                    found[name] = shown or signature(node), ast.get_docstring(node) or ""
                case ast.AnnAssign(target=target) | ast.Assign(targets=[target]), _:
                    is_text = isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
                    shown = re.sub(r" = (\w+\(.*|.{40,})", "", ast.unparse(node))
                    found[target.id] = shown, after.value.value if is_text else ""
    return [item for name, item in found.items() if not name.startswith(("_", "model_"))]


def section(title, thing):
    node = definition(thing)
    if isinstance(node, ast.FunctionDef):
        return f"### {title}\n\n```py\n{signature(node)}\n```\n\n{prose(node)}\n"
    made_by = [each for each in node.body if getattr(each, "name", "") == "__init__"]
    calls = [f"```py\n{signature(f).replace('__init__', node.name)}\n```" for f in made_by]
    listed = "\n".join(
        " ".join(f"- `{code}`: {text}".split()).rstrip(":").replace("( ", "(").replace(", )", ")")
        for code, text in members(thing)
    )
    parts = f"### {title}", *calls, prose(node), *map(prose, made_by), listed
    return "\n\n".join(filter(None, parts)) + "\n"


def page():
    rows, sections, seen = [], [], set()
    for module in map(importlib.import_module, MODULES):
        things = {name: getattr(module, name) for name in module.__all__}
        new = {name: thing for name, thing in things.items() if thing not in seen}
        seen.update(new.values())
        names = sorted(new, key=lambda name: (isinstance(new[name], type), name))
        links = ", ".join(f"[`{name}`](#{name.lower()})" for name in names)
        rows.append(f"| `{module.__name__}` | {links} |\n")
        sections.append(f"## {module.__name__}\n\n{inspect.getdoc(module)}\n")
        sections += [section(name, new[name]) for name in names]
    return "\n".join([HEAD + "".join(rows), *sections])


if __name__ == "__main__":
    PAGE.write_text(page())
