"""Frame times from tables, from sequences and from file names."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import spinetrace
from spinetrace.core.errors import InputError
from spinetrace.core.image.series import Series
from spinetrace.io.images import ImageSource, describe_image, open_image
from spinetrace.io.priors import load_builtin_prior
from spinetrace.io.projects import ProjectSnapshot, open_project
from spinetrace.io.times import convert_times, read_times
from spinetrace.project.project import Project

HOUR = 3600
DAY = 24 * HOUR


@pytest.fixture(scope="module")
def read_table(tmp_path_factory):
    """Return a function that reads a table with the given header and space-separated rows, and a frame column."""
    path = tmp_path_factory.mktemp("times") / "times.csv"

    def write_and_read(header, rows):
        lines = [f"{frame},{row.replace('_', ' ')}" for frame, row in enumerate(rows.split())]
        path.write_text("\n".join([f"frame,{header}", *lines]), "utf-8")
        return read_times(path)

    return write_and_read


@pytest.mark.parametrize(
    ("header", "rows", "expected_hours"),
    [
        ("day,time", "0,23:00:00 1,01:00:00 7,09:30:00", [0, 2, 154.5]),
        ("Day,Time", "1,9:30 3,10:00", [0, 48.5]),
        ("imaging day,time of day", "D0,09:00:00 D2,08:00:00", [0, 47]),
        ("days,hours", "0,9 1,10", [0, 25]),
        ("days,hours,minutes", "0,9,0 0,9,30 2,8,0", [0, 0.5, 47]),
        ("DIV,time (min)", "14,-30 14,30 15,-30 15,30", [0, 1, 24, 25]),
        ("week,day", "0,1 1,3", [0, 216]),
        ("seconds,days", "0,0 90000,1 180000,2", [0, 25, 50]),
        ("seconds,days", "0,0 3600,0.04 90000,1.04", [0, 1, 25]),
        ("date,day", "2023-12-31,0 2024-01-02,2", [0, 48]),
        ("date,day,minutes", "2024-05-06,Mon,0 2024-05-07,Tue,30", [0, 24.5]),
        ("session date,time,minutes", "2024-05-06,10:00:00,0 2024-05-08,12:00:00,0", [0, 50]),
        ("date,time,minutes", "2024-05-06,10:00:00,0 2024-05-06,10:30:00,30 2024-05-08,12:00:00,0", [0, 0.5, 50]),
        ("acquired,minutes", "2024-05-06,0 2024-05-08,30", [0, 48.5]),
        ("date,surgery date,days", "2024-05-06,2024-04-01,0 2024-05-07,2024-04-01,1", [0, 24]),
        ("minutes,exposure (ms),time point", "0,20,pre 60,30,post", [0, 1]),
        ("time", "-30_min 2_h 1_d", [0, 2.5, 24.5]),
        ("date", "3/13/24 3/15/24", [0, 48]),
        ("datetime", "01/02/2024_10:00 01/02/2024_11:00", [0, 1]),
    ],
)
def test_all_time_columns_are_combined(read_table, header, rows, expected_hours):
    seconds = read_table(header, rows).seconds
    assert_allclose((seconds - seconds[0]) / HOUR, expected_hours)


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        ("days,hours", "0,0 4,30", "days and hours give different times"),
        ("days,seconds", "0,0 1,86000", "could be summed"),
        ("day,minutes", "first,0 second,5", "'first' for day"),
        ("date,minutes", "2024-05-06,0 soon,5", "'soon' in line 3"),
        ("day,minutes", "0,0 ,5", "Line 3"),
        ("date", "24-03-01 24-03-05", "the year, the day or the month"),
        ("note", "a b", "no column seconds"),
    ],
)
def test_inconsistent_time_columns_are_rejected(read_table, header, rows, message):
    with pytest.raises(InputError, match=message):
        read_table(header, rows)


@settings(max_examples=25)
@given(st.lists(st.integers(0, 30 * DAY), min_size=2, max_size=5, unique=True))
def test_date_and_time_columns_round_trip(read_table, offsets):
    timestamps = [datetime(2023, 12, 20, tzinfo=UTC) + timedelta(seconds=offset) for offset in sorted(offsets)]
    rows = " ".join(f"{timestamp:%H:%M:%S,%Y-%m-%d}" for timestamp in timestamps)
    times = read_table("time,date", rows)
    assert times.seconds.tolist() == [offset - min(offsets) for offset in sorted(offsets)]
    assert times.start_time == timestamps[0]


@pytest.mark.parametrize(
    ("values", "start_date"),
    [
        ([date(2024, 2, 28), date(2024, 3, 1)], date(2024, 2, 28)),
        (["28 Feb 2024", "1 Mar 2024"], date(2024, 2, 28)),
        (np.array(["2024-02-28", "2024-03-01"], "datetime64[D]"), date(2024, 2, 28)),
        (pd.Series(["2024-02-28T12:00+02:00", "2024-03-01T10:00Z"], index=[7, 3]), date(2024, 2, 28)),
        ([timedelta(0), timedelta(days=2)], None),
        (["0 d", "48h"], None),
    ],
)
def test_sequences_of_dates_and_durations_give_seconds(values, start_date):
    times = convert_times(values)
    assert times.seconds.tolist() == [0, 2 * DAY]
    assert (times.start_time and times.start_time.date()) == start_date


@pytest.mark.parametrize("values", [["01/02/2024", "02/02/2024"], ["2024-01-01", "later"], [0, None]])
def test_ambiguous_sequences_are_rejected(values):
    with pytest.raises(InputError, match="times"):
        convert_times(values)


def write_frames(directory, names, frame_count=1, **metadata):
    """Write a file for each name. Its pixels are the index of the name."""
    for index, name in enumerate(names):
        pixels = np.full((frame_count, 24, 24), index, np.uint16)
        tifffile.imwrite(directory / f"{name}.tif", pixels, imagej=True, metadata={"axes": "TYX", **metadata})


@pytest.mark.parametrize(
    ("names", "expected_hours"),
    [
        ("cell1_day2 cell1_day10", [0, 192]),
        ("cell1day2 cell1day4", [0, 48]),
        ("m3_day_0_001 m3_day_1_001", [0, 24]),
        ("cell-1d cell-4d", [0, 72]),
        ("day-2 day0 day1", [0, 48, 72]),
        ("Day-1 Day-2", [0, 24]),
        ("DIV14 DIV21", [0, 168]),
        ("P28 P30", [0, 48]),
        ("30min 1h 1h30min 1d", [0, 0.5, 1, 23.5]),
        ("0h 0.5h 0.75h", [0, 0.5, 0.75]),
        ("0h30 1h00", [0, 0.5]),
        ("ltp_-60min ltp_-30min ltp_+30min", [0, 0.5, 1.5]),
        ("day0_0min day0_30min day1_0min", [0, 0.5, 24]),
        ("20231231_007 20240102_001", [0, 48]),
        ("2024-01-31_0930 2024-01-31_1000", [0, 0.5]),
        ("30.01.2024 01.02.2024", [0, 48]),
        ("30Apr2024 2May2024", [0, 48]),
        ("20240301_day0 20240305_day4", [0, 96]),
        ("-10 -5 0 +2 +10", None),
        ("t-2 t-1 t0 t1", None),
        ("cell-1 cell-2", None),
        ("P30_t1 P30_t2", None),
        ("t1_20s t2_10s", None),
        ("day1_001 day1_002 day2_001", None),
    ],
)
def test_file_names_give_the_order_and_guessed_times(tmp_path, names, expected_hours):
    write_frames(tmp_path, names.split())
    paths = sorted(tmp_path.iterdir())
    for source in (ImageSource(tmp_path), ImageSource(paths[0], additional_paths=tuple(paths[1:]))):
        image = open_image(source)
        assert np.asarray(image.frames)[:, 0, 0].tolist() == list(range(len(paths)))
        assert ("times" in image.description.guessed_fields) == (expected_hours is not None)
        assert (None if image.times is None else (image.times / HOUR).tolist()) == expected_hours


def test_dates_in_names_with_two_possible_orders_are_rejected(tmp_path):
    write_frames(tmp_path, ["01-02-2024", "02-01-2024"])
    with pytest.raises(InputError, match="day or the month first"):
        describe_image(ImageSource(tmp_path))


def test_movies_named_by_date_keep_their_frame_interval(tmp_path):
    write_frames(tmp_path, ["2024-03-01", "2024-03-03"], frame_count=2, finterval=30)
    image = open_image(ImageSource(tmp_path))
    assert image.times.tolist() == [0, 30, 2 * DAY, 2 * DAY + 30]
    assert image.metadata.start_time == datetime(2024, 3, 1, tzinfo=UTC)


@pytest.mark.parametrize(("second_date", "is_guessed"), [("2024-05-05T14:00:00", False), ("2024-05-01T10:01:00", True)])
def test_timestamps_override_names_and_a_contradiction_is_reported(tmp_path, second_date, is_guessed):
    for name, timestamp in (("day0", "2024-05-01T10:00:00"), ("day4", second_date)):
        metadata = {"axes": "YX", "AcquisitionDate": timestamp}
        tifffile.imwrite(tmp_path / f"{name}.ome.tif", np.ones((8, 8), np.uint16), metadata=metadata)
    description = describe_image(ImageSource(tmp_path))
    assert description.times[1] == (60 if is_guessed else 4 * DAY + 4 * HOUR)
    assert ("times" in description.guessed_fields) == is_guessed


def test_project_made_in_natural_order_reopens_in_that_order(tmp_path):
    write_frames(tmp_path, ["-5", "+2"])
    source = ImageSource(tmp_path / "-5.tif", additional_paths=(tmp_path / "+2.tif",), is_legacy=True)
    project = Project(Series(open_image(source).frames, 0.1), spinetrace.Settings(), load_builtin_prior())
    ProjectSnapshot.from_project(project, source).write_file(tmp_path / "old.spinetrace")
    reopened, _ = open_project(tmp_path / "old.spinetrace")
    assert [reopened.series.read_plane(index, 0)[0, 0] for index in range(2)] == [1, 0]


def test_unknown_and_guessed_times_are_reported_unless_given(tmp_path, small_series, caplog):
    seeds = small_series.seeds[:1]
    options = {"pixel_size": small_series.pixel_size}
    spinetrace.track(small_series.frames[:2], seeds, **options)
    assert "one imaging session" in caplog.text
    for day in (0, 4):
        tifffile.imwrite(tmp_path / f"day{day}.tif", small_series.frames[day // 4])
    caplog.clear()
    assert spinetrace.track(tmp_path, seeds, **options).measurements.seconds.tolist() == [0, 4 * DAY]
    assert "taken from the file names" in caplog.text
    assert "one imaging session" not in caplog.text
    caplog.clear()
    spinetrace.track(tmp_path, seeds, frame_interval=timedelta(minutes=1), **options)
    assert "times" not in caplog.text
