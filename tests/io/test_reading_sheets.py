"""No row, worksheet, merged cell or identifier of a sheet is lost or changed."""

import openpyxl
import pandas as pd
import pytest

from spinetrace import InputError
from spinetrace.io.spreadsheets import write_workbook
from spinetrace.io.tables import read_seeds, read_sheet
from spinetrace.study.sheet import read_rows


def build_workbook(**worksheets):
    workbook = openpyxl.Workbook()
    for name, rows in worksheets.items():
        worksheet = workbook.create_sheet(name)
        for row in rows:
            worksheet.append(row)
    return workbook


def read_workbook(workbook, directory):
    workbook.save(directory / "study.xlsx")
    return read_rows(directory / "study.xlsx")


@pytest.mark.parametrize("text", ["Aβ", "ΔCre", "α5β1 Aβ₄₂ ΔΔ ΣΩ±±§", "对照"])
def test_valid_utf8_is_read_as_utf8(tmp_path, text):
    (tmp_path / "study.csv").write_text(f"image,group\na.tif,WT\nb.tif,{text}\n", "utf-8")
    assert read_sheet(tmp_path / "study.csv", ["image"]).group.tolist() == ["WT", text]


def test_number_sign_starts_a_comment_only_without_the_required_cells(tmp_path, caplog):
    (tmp_path / "study.csv").write_text("animal,image\n# 12,a.tif\n# second cohort\n13,b.tif\n")
    assert read_sheet(tmp_path / "study.csv", ["image"]).animal.tolist() == ["# 12", "13"]
    assert "line 3 starts with #" in caplog.text


def test_unclosed_quote_is_an_error(tmp_path):
    (tmp_path / "study.csv").write_text('image,note\na.tif,"dim\nb.tif,\n')
    with pytest.raises(InputError, match=r"Line 2 .* never closed"):
        read_sheet(tmp_path / "study.csv", ["image"])


def test_worksheets_of_a_study_are_concatenated(tmp_path, caplog):
    workbook = build_workbook(
        WT=[["image", "animal"], ["a.tif", 1]], KO=[["Animal", "sex", "Image"], [2, "F", "b.tif"]], Notes=[["dim"]]
    )
    first_row, second_row = read_workbook(workbook, tmp_path)
    assert first_row.cells == {"image": "a.tif", "animal": "1", "sex": "", "worksheet": "WT"}
    assert second_row.cells == {"image": "b.tif", "animal": "2", "sex": "F", "worksheet": "KO"}
    assert second_row.line == "2 of worksheet KO"
    assert "worksheet Notes is not read" in caplog.text


def test_worksheets_that_may_be_alternatives_are_an_error(tmp_path):
    rows = [["image", "spine", "frame", "y", "x"], ["a.tif", 1, 0, 5, 5]]
    with pytest.raises(InputError, match="line 2 of worksheet new and in line 2 of worksheet old"):
        read_workbook(build_workbook(new=rows, old=rows), tmp_path)
    with pytest.raises(InputError, match="worksheets new, old"):
        read_seeds(tmp_path / "study.xlsx")


def test_merged_cell_applies_to_all_its_rows(tmp_path):
    workbook = build_workbook(study=[["Cohort 1"], ["group", "image"], ["WT", "a"], [None, "b"], [], ["KO", "c"]])
    workbook["study"].merge_cells("A1:B1")
    workbook["study"].merge_cells("A3:A5")
    assert [row.cells["group"] for row in read_workbook(workbook, tmp_path)] == ["WT", "WT", "KO"]


def test_identifiers_keep_their_displayed_zeros_and_numbers_are_not_rounded(tmp_path):
    workbook = build_workbook(study=[["image", "animal"], ["a", 3.1], ["b", 3.1], ["c", 7], ["d", 0.0725]])
    for cell, number_format in (("B3", "0.00"), ("B4", "000"), ("B5", "0.00")):
        workbook["study"][cell].number_format = number_format
    identifiers = [row.cells["animal"] for row in read_workbook(workbook, tmp_path)]
    assert identifiers == ["3.1", "3.10", "007", "0.0725"]
    write_workbook({"units": pd.DataFrame({"unit": identifiers, "value": 1.5})}, tmp_path / "results.xlsx")
    rows = list(openpyxl.load_workbook(tmp_path / "results.xlsx")["units"].values)
    assert rows[1:] == [(identifier, 1.5) for identifier in identifiers]
