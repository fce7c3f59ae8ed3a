"""Write docs/rules.md from the rule classes."""

from pathlib import Path

from fxmend._manual import entries, met_entries

PAGE = Path(__file__).parents[1] / "docs" / "rules.md"
HEAD = """# Rules

`fxmend rules` lists these, and `fxmend explain CODE` prints one.
`python scripts/write_rule_pages.py` makes this page from the rule classes.

The effect is the usual one; a finding gives the effect on its own node. Some rules also mend a node
without a finding, where ExecuTorch handles it as given but only just, or would not once the graph
is repaired. The `RUN` and `PAS` codes at the end are no rules: they name what was met on the way.

| code | name | effect | fix |
|---|---|---|---|
"""


def page():
    rows = "".join(
        f"| [{e.code}](#{e.code.lower()}-{e.name.lower()}) | {e.name} | {e.effect} |"
        f" {'none' if not e.fix else 'exact' if e.exact else 'approximate'} |\n"
        for e in entries()
    )
    return "\n".join([HEAD + rows, *(entry.page() for entry in (*entries(), *met_entries()))])


if __name__ == "__main__":
    PAGE.write_text(page())
