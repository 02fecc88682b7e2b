"""A full disk gives one error for every export, and leaves no file."""

import gc
import sys

import pytest

import spinetrace
from spinetrace.io.exports import export_result, plan_export

resource = pytest.importorskip("resource", reason="a file size limit simulates the full disk")
OUTPUT_NAMES = ("tables", "xlsx", "plots", "report", "overlay", "heads", "ome", "rois", "movie", "nwb")


@pytest.fixture(scope="module")
def result(small_series):
    return spinetrace.track(
        small_series.frames[:2], small_series.seeds[:2], pixel_size=small_series.pixel_size, frame_interval=30
    )


@pytest.mark.parametrize("output_name", OUTPUT_NAMES)
def test_export_raises_one_input_error_and_leaves_nothing(result, output_name, tmp_path, monkeypatch):
    if output_name == "nwb":
        pytest.importorskip("pynwb")
    unraisable_errors = []
    monkeypatch.setattr(sys, "unraisablehook", unraisable_errors.append)
    paths = plan_export(tmp_path / "out", output_name, [])
    name, writer = [*paths.get_writers(False).items()][2]

    def write_to_full_disk(path):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
        try:
            writer(result, path)
        finally:
            gc.collect(1)
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.raises(spinetrace.InputError, match=f"^Cannot write .*{name}: [^\n]*$"):
        export_result(result, paths, {name: write_to_full_disk})
    assert not (tmp_path / "out").exists()
    assert unraisable_errors == []
