import re

import openpyxl
import pandas as pd

import spinetrace
from spinetrace.core.measure.experiment import Experiment
from spinetrace.io.exports import export_result, plan_export
from spinetrace.io.projects import ProjectSnapshot, open_project
from spinetrace.io.spreadsheets import write_table, write_workbook
from spinetrace.project import edits

MARKUP_TEXT = '=HYPERLINK("x")<script>alert(1)</script>'


def test_report_tables_and_plots_are_exported_with_escaped_text(tmp_path, make_project, small_series):
    project = make_project()
    edits.set_experiment(project, Experiment(3, (2,)))
    edits.set_exclusion(project, 4, MARKUP_TEXT)
    edits.mark_frames(project, 1, [6, 7], "absent")
    export_result(
        spinetrace.Result(project, "<b>cell</b>"), plan_export(tmp_path, ["report", "tables", "xlsx", "plots"], [])
    )
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not re.search(r"<script|<b>|src=\"(?!data:)", page)
    assert all(text in page for text in ("&lt;script&gt;", "6, 7", "particles = 64", "Spinetrace 0."))
    assert pd.read_csv(tmp_path / "plasticity.csv").spine.tolist() == [1, 2, 3]
    assert pd.read_csv(tmp_path / "turnover.csv").lost.sum() == 1
    assert pd.read_excel(tmp_path / "tables.xlsx", "measurements").excluded.dropna().unique().tolist() == [MARKUP_TEXT]
    file_signatures = [(tmp_path / f"change.{suffix}").read_bytes()[:4] for suffix in ("svg", "pdf", "png")]
    assert file_signatures == [b"<?xm", b"%PDF", b"\x89PNG"]
    ProjectSnapshot.from_project(project, None).write_file(tmp_path / "work.spinetrace")
    reopened = spinetrace.Result(open_project(tmp_path / "work.spinetrace", small_series.frames)[0])
    assert reopened.measurements.volume.notna().any()
    for name, table in spinetrace.Result(project).tables().items():
        pd.testing.assert_frame_equal(reopened.tables()[name], table)


def test_formulas_are_escaped_and_numbers_are_not(tmp_path):
    cell_texts = ["+/-", "-/-", "+/fl", "-3.5", "007", "=1+1", "@x", "-cmd|x", "+A1"]
    table = pd.DataFrame({"=name": cell_texts, "change": -0.5})
    write_table(table, tmp_path / "a.csv")
    lines = (tmp_path / "a.csv").read_text().splitlines()
    assert lines == [
        "'=name,change",
        *(f"{text},-0.5" for text in cell_texts[:5]),
        *(f"'{text},-0.5" for text in cell_texts[5:]),
    ]
    write_workbook({"a": table}, tmp_path / "a.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "a.xlsx")["a"]["A"]
    assert [cell.value for cell in cells] == ["=name", *cell_texts]
    assert "f" not in {cell.data_type for cell in cells}
