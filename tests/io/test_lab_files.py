"""End-to-end runs on image files, through the command line and the Python API."""

import json

import numpy as np
import pandas as pd
import tifffile
from click.testing import CliRunner

import spinetrace
from spinetrace.cli import command_group
from spinetrace.io.projects import open_project


def run_command(*arguments):
    return CliRunner().invoke(command_group, list(map(str, arguments)), catch_exceptions=False).stdout


def test_info_prints_axes_and_calibration(stack_file):
    assert json.loads(run_command("info", stack_file, "--json")) == {
        "axes": "TZYX", "shape": [4, 12, 100, 125], "pixel_size": 0.08, "z_step": 1, "times": None, "guessed": [],
    }  # fmt: skip
    assert "Z step: 1 µm" in run_command("info", stack_file)


def test_directory_and_file_list_give_the_labels_of_a_single_file(tmp_path, small_series, input_files, tracked_result):
    directory = tmp_path / "cellule n° 3"
    directory.mkdir()
    for index, frame in enumerate(small_series.frames):
        tifffile.imwrite(directory / f"été t{index + 5}.tif", frame.astype(np.int16) - 300)
    for variant_index, image_paths in enumerate(([directory], sorted(directory.iterdir()))):
        project_path = tmp_path / f"{variant_index}.spinetrace"
        run_command(
            "track",
            *image_paths,
            "--seeds",
            input_files[1],
            "--pixel-size",
            0.08,
            "--out",
            tmp_path / "out",
            "--project",
            project_path,
        )
        np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/labels.tif"), tracked_result.labels)
        np.testing.assert_array_equal(spinetrace.Result(open_project(project_path)[0]).labels, tracked_result.labels)


def test_stack_without_seeds_is_exported_and_reopened(tmp_path, stack_file, small_series, compute_mean_dice):
    project_path = tmp_path / "stack.spinetrace"
    run_command("track", stack_file, "--out", tmp_path, "--project", project_path, "--also", "rois,ome,overlay,heads")
    with tifffile.TiffFile(tmp_path / "labels.tif") as file:
        labels = file.asarray()
        assert file.series[0].axes == "TZYX"
        assert file.imagej_metadata["spacing"] == 1
    assert compute_mean_dice(labels.max(1), small_series.labels[:4]) > 0.85
    reopened = spinetrace.Result(open_project(project_path)[0])
    np.testing.assert_array_equal(reopened.labels, labels)
    assert reopened.measurements.z.notna().any()
    np.testing.assert_allclose(reopened.measurements.z, pd.read_csv(tmp_path / "measurements.csv").z)
    retracked_result = spinetrace.track(stack_file, start=tmp_path / "RoiSet.zip", start_frame=2)
    assert compute_mean_dice(retracked_result.labels > 0, labels > 0) > 0.85
    retracked_result = spinetrace.track(stack_file, start=tmp_path / "labels.tif", start_frame=1)
    assert compute_mean_dice(retracked_result.labels, labels) > 0.85
