"""The declared columns, and the stored form of the measurement records."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from spinetrace import Result
from spinetrace.analysis import columns
from spinetrace.analysis.dendrite_table import DENDRITE_COLUMNS
from spinetrace.io.projects import PROJECT_FORMAT, ProjectSnapshot, open_project

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("page_name", "declared_columns"), [("measurements.md", columns.COLUMNS), ("dendrites.md", DENDRITE_COLUMNS)]
)
def test_manual_lists_the_declared_columns(page_name, declared_columns):
    script = runpy.run_path(str(ROOT / "scripts" / "write_column_lists.py"))
    page_text = (ROOT / "docs" / page_name).read_text("utf-8")
    assert script["update_column_lists"](page_text) == page_text, "Run python scripts/write_column_lists.py"
    assert all(f"| `{column.name}` |" in page_text for column in declared_columns)


def test_table_has_the_declared_order_and_precision():
    values = {
        columns.TOUCHING: [True],
        columns.CHANNEL_INTENSITY.bind_channel(2): [1.0],
        columns.CHANNEL_RATIO.bind_channel(0): [1.0],
        columns.Y: [1.23456],
    }
    table = columns.build_table(values, [2, 0])
    assert list(table) == ["y", "channel0_ratio", "channel2_intensity", "touching"]
    assert table.y[0] == 1.235


def test_table_rejects_an_undeclared_column():
    with pytest.raises(ValueError, match="not in list"):
        columns.build_table({columns.Column("volmue", "", ""): [1.0]})


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_stored_measurements_survive_saving_again(version, tmp_path):
    original_path = ROOT / "tests" / "data" / f"format-{version}.spinetrace"
    saved_path = tmp_path / "saved.spinetrace"
    project, source = open_project(original_path)
    ProjectSnapshot.from_project(project, source).write_file(saved_path)
    with (
        PROJECT_FORMAT.open_for_reading(original_path) as (header, arrays),
        PROJECT_FORMAT.open_for_reading(saved_path) as (saved_header, saved_arrays),
    ):
        assert saved_header.measures == header.measures
        for name in ("outlines/measures", "outlines/numbers"):
            np.testing.assert_array_equal(saved_arrays[name], arrays[name])
    table = Result(project).measurements
    assert table.volume.notna().any()
    assert all(columns.get_column(name).description for name in table)
    pd.testing.assert_frame_equal(Result(open_project(saved_path)[0]).measurements, table, check_exact=True)
