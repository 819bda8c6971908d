"""The schema and the manual's tables follow the code."""

import re

from locations import ROOT
from tools.reference.keys import build_schema
from tools.reference.pages import fill_page, render_files


def test_what_is_generated_is_current():
    for file, text in render_files(ROOT).items():
        assert file.read_text("utf-8") == text, f"{file.name} is stale: run make generated"


def test_the_manual_has_every_table():
    marked = set(re.findall(r"generated: ([\w ]+) -->", "".join(render_files(ROOT).values())))
    sections = {f"keys {name}" for name in ["Sweep", *build_schema()["$defs"]]}
    assert marked == sections | {"engines", "columns Row", "columns SampleRow"}


def test_only_the_marked_part_is_rewritten():
    page = fill_page("before\n<!-- generated: engines -->\nstale\n<!-- end -->\nafter\n")
    assert page.startswith("before\n") and page.endswith("\nafter\n")
    assert "stale" not in page
    assert "| `int8`, `q8_0` | Q8_0" in page
