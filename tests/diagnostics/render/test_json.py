import json
from pathlib import Path

import jsonschema
import pytest

from fxmend.diagnostics import InputError, Report
from fxmend.diagnostics.render.json import schema

PUBLISHED = json.loads((Path(__file__).parents[3] / "docs/report.schema.json").read_bytes())


def test_the_published_schema_is_current():
    assert schema() == PUBLISHED, "run scripts/write_report_schema.py"


def test_a_report_is_strict_json_and_meets_the_schema(lowered):
    document = json.loads(lowered.to_json(), parse_constant=pytest.fail)
    jsonschema.validate(document, PUBLISHED)
    assert document["format_version"] == 1
    assert document["verification"]["outputs"][1]["db"] == "Infinity"


def test_a_report_loads_back(lowered, tmp_path):
    assert Report.from_json(lowered.to_json()) == lowered
    lowered.save(tmp_path / "résumé")
    assert Report.load(tmp_path / "résumé") == lowered


def test_the_suffix_chooses_the_format(lowered, tmp_path):
    lowered.save(tmp_path / "report.TXT")
    assert (tmp_path / "report.TXT").read_text() == lowered.render("text")


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (b"", "not JSON"),
        (b"\x80PK", "not JSON"),
        (b"3", "not an fxmend report"),
        (b"[]", "an array"),
        (b'{"version": "2.1.0"}', "lacks a format_version"),
        (b'{"format_version": 2}', "format 2.*Upgrade"),
        (b'{"format_version": 1, "target": "qnn"}', "target"),
        (b'{"format_version": 1, "target": {"backend": 3}}', "target"),
        (b'{"format_version": 1, "target": {"backend": "vulkan"}}', "command: Field required"),
    ],
)
def test_a_foreign_file_gets_a_message(tmp_path, document, cause):
    (tmp_path / "other.json").write_bytes(document)
    with pytest.raises(InputError, match=rf"other\.json.*{cause}"):
        Report.load(tmp_path / "other.json")


def test_a_missing_file_gets_a_message(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        Report.load(tmp_path / "absent.json")
