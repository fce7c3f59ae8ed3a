"""What is generated stays true to its source, and the manual's code runs."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fxmend._catalogue import all_rules, own_preconditions
from fxmend.cli import app
from support import code_of

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


def test_the_operator_tables_are_those_of_the_installed_executorch(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts" / "generate_tables.py", tmp_path], check=True)
    for table in ("diagnostics/socs.json", "passes/graph/operators.json"):
        assert (tmp_path / table).read_text() == (ROOT / table).read_text()


@pytest.mark.parametrize("name", ["write_rule_pages.py", "write_api_page.py"])
def test_a_generated_page_is_current(name):
    script = runpy.run_path(ROOT / "scripts" / name)
    assert script["PAGE"].read_text() == script["page"](), f"Run python scripts/{name}."


def test_rules_lists_each_rule_and_explain_prints_one():
    known = (*all_rules(), *own_preconditions())
    listed = CliRunner().invoke(app, ["rules"]).stdout
    assert [line.split()[0] for line in listed.splitlines()] == sorted(r.code for r in known)
    assert "COL002" not in CliRunner().invoke(app, ["rules", "-t", "xnnpack"]).stdout
    assert "cannot lower a dilated unfold" in CliRunner().invoke(app, ["explain", "col002"]).stdout
    assert "killed the worker" in CliRunner().invoke(app, ["explain", "RUN002"]).stdout
    assert CliRunner().invoke(app, ["explain", "COL099"]).exit_code == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    script = tmp_path / "page.py"
    script.write_text(code_of(page))
    monkeypatch.chdir(tmp_path)
    assert "fxmend" in script.read_text()
    runpy.run_path(str(script), run_name="__main__")
