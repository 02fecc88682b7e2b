"""Seeds, times and sheets as Fiji and spreadsheets save them."""

from contextlib import suppress
from datetime import date, time

import numpy as np
import openpyxl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from spinetrace.core.errors import InputError
from spinetrace.io.tables import read_seeds, read_sheet
from spinetrace.io.times import read_times
from spinetrace.study.sheet import read_rows

SERIES_SHAPE = (9, 200, 200)
STACK_SHAPE = (9, 5, 200, 200)


@pytest.fixture(scope="module")
def write_table(tmp_path_factory):
    """A function that writes text as a CSV file, or a list of rows as a workbook, and returns the path."""
    directory = tmp_path_factory.mktemp("tables")

    def write_file(content):
        if isinstance(content, str):
            (directory / "table.csv").write_text(content, "utf-8")
            return directory / "table.csv"
        workbook = openpyxl.Workbook()
        worksheet = workbook.create_sheet()
        for row in content:
            worksheet.append(row)
        workbook.save(directory / "table.xlsx")
        return directory / "table.xlsx"

    return write_file


@pytest.mark.parametrize(
    ("content", "pixel_size", "shape", "expected_seed"),
    [
        ("spine,frame,y,x,Z\n7,2,40,120,3", None, None, [7, 2, 40, 120, 3]),
        ([["Cell 3"], [], ["X", "Y", "Frame", "Spine"], [120.5, 40, 2, 7]], None, None, [7, 2, 40, 120.5]),
        (" ,Area,X,Y,Slice\n7,0,120,40,3", None, None, [7, 2, 40, 120]),
        (" \tX\tY\tCh\tSlice\tFrame\n7\t120.5\t40.5\t2\t4\t3", 0.1, STACK_SHAPE, [7, 2, 40, 120, 3]),
        (" ,X,Y,Frame\n7,12.05,8.1,3", (0.2, 0.1), SERIES_SHAPE, [7, 2, 40, 120]),
        ("Mean,X,Y,Slice\n9,120,40,3", None, (1, 5, 200, 200), [1, 0, 40, 120, 2]),
        (" ,Area,X,Y,Slice\n7,0,120.3,40.6,3", None, SERIES_SHAPE, [7, 2, 40.6, 120.3]),
        (" ,Area,X,Y,Slice\n7,64,120,40,3", None, SERIES_SHAPE, [7, 2, 39.5, 119.5]),
        ("index,axis-0,axis-1,axis-2\n0.0,1.9999,40.5,120", 0.1, SERIES_SHAPE, [1, 2, 40.5, 120]),
        ("index,axis-0,axis-1,axis-2,axis-3,spine\n0,2,3,40,120,7", 0.1, STACK_SHAPE, [7, 2, 40, 120, 3]),
        ("index,axis-0,axis-1,axis-2\n0,3,40,120", 0.1, (1, 5, 200, 200), [1, 0, 40, 120, 3]),
        ("index,axis-0,axis-1\n0,40,120", 0.1, (1, 200, 200), [1, 0, 40, 120]),
    ],
)
def test_seeds_are_converted_to_zero_based_pixels(write_table, content, pixel_size, shape, expected_seed):
    seeds = read_seeds(write_table(content), pixel_size, shape)
    assert list(seeds) == ["spine", "frame", "y", "x", "z"][: len(expected_seed)]
    np.testing.assert_allclose(seeds, [expected_seed])


@pytest.mark.parametrize(
    ("content", "shape", "expected_message"),
    [
        (" ,X,Y,Slice\n1,12.05,8.1,3", None, "µm or inches"),
        (" ,X,Y,Slice\n1,1.667,0.556,3", SERIES_SHAPE, "µm or inches"),
        (" ,X,Y,Slice\n1,120,40,3", STACK_SHAPE, "no Frame"),
        (" ,X,Y,Frame\n1,120,40,0", SERIES_SHAPE, "counts from 0"),
        (",frame,y,x\n0,1,40,120", SERIES_SHAPE, "no column spine"),
        ("index,axis-0,axis-1,axis-2\n0,3,40,120", STACK_SHAPE, "3 axes"),
        ("index,shape-type,vertex-index,axis-0,axis-1,axis-2\n0,line,0,3,40,120", SERIES_SHAPE, "shapes"),
    ],
)
def test_ambiguous_seed_table_is_rejected(write_table, content, shape, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_seeds(write_table(content), 0.1, shape)


@pytest.mark.parametrize(
    ("content", "hours"),
    [
        ("frame,time\n1,2024-02-02 10:00\n0,2024-02-01T09:00:00", 25),
        ("frame,date\n0,12/02/2024\n1,13/02/2024", 24),
        ("frame,date\n0,2/12/2024 9:00 AM\n1,2/13/2024 1:00 PM", 28),
        ("frame,date\n0,1 Feb 2024\n1,2 Feb 2024", 24),
        ("frame,time\n0,09:00:00\n1,10:30:00", 1.5),
        ([["frame", "Date", "Time"], [0, date(2024, 2, 1), time(9)], [1, date(2024, 2, 2), time(10)]], 25),
        ('frame,seconds\n0,0\n1,"5,400.0"', 1.5),
        ("frame;seconds\n0;0\n1;5.400,0", 1.5),
        ("frame;seconds\n0;0\n1;5\xa0400", 1.5),
    ],
)
def test_timestamps_and_numbers_are_converted_to_seconds(write_table, content, hours):
    assert list(read_times(write_table(content)).seconds) == [0, hours * 3600]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("frame;seconds\n0;0,5\n1;5.400", "decimals or thousands"),
        ("frame;seconds\n0;0\n1;5,400", "decimals or thousands"),
        ("frame,date\n0,01/02/2024\n1,02/02/2024", "day or the month"),
        ("frame,date\n0,13/02/2024\n1,02/14/2024", "unclear"),
        ("frame,time\n0,00:00\n1,10:30", "line 2"),
        ("frame,time\n0,0\n1,2000", "seconds, minutes"),
    ],
)
def test_ambiguous_times_are_rejected(write_table, content, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_times(write_table(content))


def test_sheet_keeps_its_text_and_line_numbers(write_table):
    sheet = read_sheet(
        write_table('image list\n\nImage; Mouse ;Note;\na.tif;007;"1,50\nx";\n;;;\nb.tif;NA\n'), ["image"]
    )
    assert sheet.to_dict("index") == {
        4: {"image": "a.tif", "Mouse": "007", "Note": "1,50\nx"},
        7: {"image": "b.tif", "Mouse": "NA", "Note": ""},
    }


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["APV 50 µM", "Zelle_grün.tif", "37 °C ± 1", "contrôle – 5 €"])
def test_sheet_is_read_in_each_encoding_that_excel_saves(tmp_path, text, encoding):
    (tmp_path / "study.csv").write_text(f"image;note\na.tif;{text}\n", encoding)
    assert list(read_sheet(tmp_path / "study.csv", ["image"]).note) == [text]


def test_group_names_are_unicode_normalized_and_paths_are_not(tmp_path):
    (tmp_path / "s.csv").write_text("image,line\nu\u0308.tif,gru\u0308n\xa01\nb.tif,grün 1\n", "utf-8")
    first_row, second_row = read_rows(tmp_path / "s.csv")
    assert first_row.cells["line"] == "grün 1"
    assert second_row.cells["line"] == "grün 1"
    assert first_row.files["image"].name == "u\u0308.tif"


def test_sheet_in_an_unsupported_code_page_is_rejected(tmp_path):
    (tmp_path / "study.csv").write_text("image,группа\na.tif,контроль\n", "cp1251")
    with pytest.raises(InputError, match="CSV UTF-8"):
        read_sheet(tmp_path / "study.csv", ["image"])


def read_seconds(path):
    return read_times(path).seconds


CELLS = st.sampled_from(["0", "1", "2,5", "", '"', "inf", "\0", "x", "2024-01-31", "0001-01-01", "1/2/2024", "9:00:00"])


@pytest.mark.parametrize(
    ("header", "valid_rows", "read_values"),
    [
        ("spine;frame;y;x", ["1;0;5;9", "2;1;6;8"], read_seeds),
        (" ;X;Y;Slice", ["1;9;5;1", "2;8;6;2"], read_seeds),
        ("frame;date;time", ["0;2024-01-30;8:00:00", "1;2024-02-01;10:00:00"], read_seconds),
        ("frame;days", ["0;0", "1;4"], read_seconds),
    ],
)
@settings(max_examples=50)
@example(replacements={})
@given(replacements=st.dictionaries(st.tuples(st.integers(0, 1), st.integers(0, 3)), CELLS, max_size=2))
def test_modified_table_gives_finite_numbers_or_an_input_error(
    write_table, header, valid_rows, read_values, replacements
):
    rows = [row.split(";") for row in valid_rows]
    for (row_index, column_index), text in replacements.items():
        row = rows[row_index]
        row[column_index % len(row)] = text
    path = write_table("\n".join([header, *map(";".join, rows)]))
    try:
        values = np.asarray(read_values(path))
    except InputError:
        assert replacements, "The unmodified table must be accepted."
    else:
        assert len(values) >= (1 if replacements else len(valid_rows))
        assert np.isfinite(values).all()


@settings(max_examples=200)
@given(
    st.sampled_from(["spine;frame;y;x", " ;X;Y;Slice", "frame;date;time", "frame;days", "frame;x;y;X;;"]),
    st.lists(st.lists(CELLS, min_size=1, max_size=4).map(";".join), max_size=3),
)
def test_random_table_gives_finite_numbers_or_an_input_error(write_table, header, rows):
    """Most of these tables are invalid. The previous test covers the tables that are accepted."""
    path = write_table("\n".join([header, *rows]))
    for read_values in (read_seeds, read_seconds):
        with suppress(InputError):
            assert np.isfinite(np.asarray(read_values(path))).all()
