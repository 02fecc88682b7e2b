"""The acquisition metadata in an NWB export."""

import re
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest
import tifffile
from click.testing import CliRunner

import spinetrace
from spinetrace.cli import command_group
from spinetrace.core.image.metadata import Metadata
from spinetrace.study.row_directory import RowDirectory
from spinetrace.study.sheet import read_rows

pynwb = pytest.importorskip("pynwb", reason="h5py has no build for Python 3.15")


@pytest.fixture
def read_nwb():
    streams = []

    def read_file(output_directory):
        streams.append(pynwb.NWBHDF5IO(output_directory / "results.nwb"))
        return streams[-1].read()

    yield read_file
    for stream in streams:
        stream.close()


@pytest.fixture
def ome_inputs(tmp_path, small_series):
    """Return the paths of an OME-TIFF that states its date, indicator and wavelength, and of one seed."""
    channel = {"Fluor": "tdTomato", "ExcitationWavelength": 1.04, "ExcitationWavelengthUnit": "µm"}
    metadata = {"axes": "TYX", "PhysicalSizeX": small_series.pixel_size, "TimeIncrement": 20, "Channel": channel}
    metadata["AcquisitionDate"] = "2024-06-03T15:20:00"
    tifffile.imwrite(tmp_path / "cell.ome.tif", small_series.frames[:3], photometric="minisblack", metadata=metadata)
    small_series.seeds[:1].to_csv(tmp_path / "seeds.csv", index=False)
    return tmp_path / "cell.ome.tif", tmp_path / "seeds.csv"


def test_header_and_options_are_exported_from_a_saved_project(tmp_path, ome_inputs, read_nwb, caplog):
    project_path = tmp_path / "cell.spinetrace"
    options = ["--nwb-subject=12/3", "--nwb-species=mouse", "--nwb-sex=female", "--nwb-age=12 weeks"]
    options += ["--nwb-location=CA1", "--stimulus=0.25", f"--project={project_path}", f"--out={tmp_path / 'first'}"]
    CliRunner().invoke(
        command_group, ["track", str(ome_inputs[0]), f"--seeds={ome_inputs[1]}", *options], catch_exceptions=False
    )
    spinetrace.measure_again(project_path, out=tmp_path / "second", also="nwb")
    file = read_nwb(tmp_path / "second")
    subject = file.subject
    plane = file.imaging_planes["ImagingPlane"]
    assert file.session_start_time == datetime(2024, 6, 3, 15, 20, tzinfo=UTC)
    assert subject.subject_id == "12-3"
    assert subject.species == "Mus musculus"
    assert subject.sex == "F"
    assert subject.age == "P12W"
    assert plane.indicator == "tdTomato"
    assert plane.location == "CA1"
    assert plane.excitation_lambda == 1040
    assert file.processing["ophys"]["Fluorescence"]["volume"].rate == pytest.approx(1 / 20)
    assert file.epochs.to_dataframe()[["start_time", "stop_time"]].to_numpy().tolist() == [[15, 20]]
    assert "NWB" not in caplog.text


def test_unknown_metadata_is_named_in_a_warning_and_in_the_file(tmp_path, small_series, read_nwb, caplog):
    options = {"pixel_size": small_series.pixel_size, "times": [10, 20, 50], "nwb_indicator": "EGFP"}
    spinetrace.track(small_series.frames[:3], small_series.seeds[:1], out=tmp_path, also="nwb", **options)
    file = read_nwb(tmp_path)
    assert "start_time, subject, species, sex, age, location, excitation_nm" in file.notes
    assert np.isnan(file.imaging_planes["ImagingPlane"].excitation_lambda)
    assert file.processing["ophys"]["Fluorescence"]["volume"].timestamps[:].tolist() == [0, 10, 40]
    assert "nwb_start_time=, nwb_subject=" in caplog.text
    assert "nwb_indicator" not in caplog.text


def test_options_override_the_header_even_at_the_default_wavelength(tmp_path, ome_inputs):
    start_time = datetime(2023, 1, 5, 9, tzinfo=timezone(timedelta(hours=-5)))
    options = {"laser_nm": 920, "nwb_start_time": start_time, "project": tmp_path / "cell.spinetrace"}
    metadata = spinetrace.track(*ome_inputs, **options).series.metadata
    assert metadata == Metadata(start_time=start_time, indicator="tdTomato", excitation_nm=920)


def test_sheet_columns_change_the_export_without_tracking_again(tmp_path, ome_inputs, read_nwb):
    sheet_path = tmp_path / "study.csv"
    row_directory = tmp_path / "results" / "a"
    header = "name,image,seeds,also,Mouse,sex,age (days),date,nwb location\n"
    sheet_path.write_text(header + "a,cell.ome.tif,seeds.csv,nwb,007,?,,,\n")
    RowDirectory(row_directory).update(read_rows(sheet_path)[0].parse_options())
    with pynwb.NWBHDF5IO(row_directory / "results.nwb") as stream:
        subject = stream.read().subject
        assert subject.subject_id == "007"
        assert subject.sex == "U"
        assert subject.age is None
    modification_time = (row_directory / "project.spinetrace").stat().st_mtime_ns
    sheet_path.write_text(header + "a,cell.ome.tif,seeds.csv,nwb,007,male,90,2024-01-01,VISp\n")
    options = read_rows(sheet_path)[0].parse_options()
    assert not RowDirectory(row_directory).is_current(options)
    RowDirectory(row_directory).update(options)
    assert RowDirectory(row_directory).is_current(options)
    file = read_nwb(row_directory)
    assert file.subject.sex == "M"
    assert file.subject.age == "P90D"
    assert file.imaging_planes["ImagingPlane"].location == "VISp"
    assert file.session_start_time.month == 6
    assert (row_directory / "project.spinetrace").stat().st_mtime_ns == modification_time


@pytest.mark.parametrize(
    ("text", "expected"), [("P90", "P90D"), ("3 months", "P3M"), ("p10w/p12w", "P10W/P12W"), ("2,5 wk", "P2.5W")]
)
def test_ages_become_iso_durations(text, expected):
    assert Metadata.from_options({"nwb_age": text}).age == expected


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("nwb_age", "90"),
        ("nwb_sex", "x"),
        ("nwb_species", "C57BL/6"),
        ("nwb_start_time", "01/02/2024"),
        ("nwb_start_time", "2999-01-01"),
        ("nwb_emission_nm", "0.51"),
    ],
)
def test_invalid_metadata_is_rejected_before_any_output(tmp_path, small_series, option, value):
    with pytest.raises(spinetrace.InputError, match=re.escape(f"{option}={value} is not valid")):
        spinetrace.track(
            small_series.frames, pixel_size=small_series.pixel_size, out=tmp_path / "out", also="nwb", **{option: value}
        )
    assert not (tmp_path / "out").exists()
