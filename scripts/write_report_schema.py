"""Write docs/report.schema.json. Run it after a change to the fields of a report."""

import json
from pathlib import Path

from fxmend.diagnostics.render.json import schema

destination = Path(__file__).parents[1] / "docs" / "report.schema.json"
destination.write_text(json.dumps(schema(), indent=2) + "\n", encoding="utf-8")
