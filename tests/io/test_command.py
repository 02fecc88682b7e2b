"""The command and the files that it reads and writes."""

import re
import subprocess
import sys
from pathlib import Path
from typing import get_type_hints

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import roifile
import tifffile

import spinetrace
from spinetrace.analysis.results import Result
from spinetrace.cli import main
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.settings import Settings, SettingsKeywords, TrainingKeywords, TrainingSettings
from spinetrace.io.exports import export_result, plan_export
from spinetrace.io.images import ImageSource, open_image
from spinetrace.io.rois import rasterize_roi
from spinetrace.io.tables import read_seeds
from spinetrace.io.times import read_times
from spinetrace.project import edits


@pytest.fixture
def run_command(monkeypatch, capsys):
    """A function that calls `main` and returns the exit status and the text on stderr."""

    def call_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["spinetrace", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        exit_code = exit_info.value.code
        if isinstance(exit_code, str):
            return 1, exit_code
        return exit_code or 0, capsys.readouterr().err

    return call_main


def test_command_exports_equal_the_python_result(run_command, input_files, tracked_result, tmp_path):
    output_directory = tmp_path / "results"
    options = ["--out", output_directory, "--also", "ome,movie", "--also", "overlay"]
    status, _ = run_command("track", input_files[0], "--seeds", input_files[1], *options)
    assert status == 0
    for name in ("labels.tif", "labels.ome.tif"):
        image = open_image(ImageSource(output_directory / name))
        np.testing.assert_array_equal(image.frames, tracked_result.labels)
        assert image.pixel_size == pytest.approx(0.08)
    assert tracked_result.measurements.volume.notna().all()
    pd.testing.assert_frame_equal(pd.read_csv(output_directory / "measurements.csv"), tracked_result.measurements)
    with PIL.Image.open(output_directory / "overlay.gif") as movie:
        assert movie.n_frames == 8
    assert len(list(output_directory.glob("[!.]*"))) == 5


def test_readme_examples_run_in_an_empty_directory(run_command, tmp_path, monkeypatch):
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    for line in re.findall(r"^spinetrace (\w.*)", readme, re.MULTILINE):
        assert not run_command(*line.split())[0]
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], namespace)
    np.testing.assert_array_equal(tifffile.imread("results/labels.tif"), namespace["result"].labels)


def test_demo_runs_as_a_process_without_a_display(tmp_path, monkeypatch):
    if sys.platform != "linux":
        pytest.skip("other systems always have a screen")
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    subprocess.run([sys.executable, "-m", "spinetrace", "demo"], cwd=tmp_path, check=True)
    assert {path.name for path in (tmp_path / "sample-results").glob("[!.]*")} == {
        "labels.tif",
        "measurements.csv",
        "overlay.png",
    }


def test_cli_module_imports_no_slow_library():
    slow_imports = {"numpy", "napari", "numba", "pandas", "pydantic"}
    code = f"import sys, spinetrace.cli; print(sorted({slow_imports} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("settings_class", "keywords"), [(Settings, SettingsKeywords), (TrainingSettings, TrainingKeywords)]
)
def test_keyword_types_match_the_settings_fields(settings_class, keywords):
    assert get_type_hints(keywords) == get_type_hints(settings_class)


def test_settings_are_parsed_from_text():
    raw_values = {
        "Method": " Chan_Vese",
        "particles": "32.0",
        "random-seed": np.int64(3),
        "occlusion": "OFF ",
        "blur": "0.1",
    }
    assert Settings.from_mapping(raw_values) == Settings(
        method="chan-vese", particles=32, random_seed=3, occlusion=False, blur=0.1
    )
    for name, value, remedy in (
        ("blur", "nan", "a number from 0.0 to 0.4"),
        ("particles", 2.5, "a whole number"),
        ("occlusion", None, "on or off"),
        ("method", "fast", "particle, temporal"),
    ):
        with pytest.raises(spinetrace.InputError, match=f"^{name}={value} is not valid.*{remedy}"):
            Settings(**{name: value})


def truncate_file(path, fraction):
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])


def write_truncated_zlib_tiff(image, fraction):
    tifffile.imwrite(image, tifffile.imread(image), compression="zlib")
    truncate_file(image, fraction)


INVALID_INPUTS = {
    "cut-off image": (lambda image, _: truncate_file(image, 0.6), [], "cut off"),
    "cut-off compressed image": (
        lambda image, _: write_truncated_zlib_tiff(image, 0.6),
        ["--pixel-size=0.08"],
        "cut off",
    ),
    "last bytes missing": (lambda image, _: write_truncated_zlib_tiff(image, 0.99), ["--pixel-size=0.08"], "cut off"),
    "not an image": (lambda image, _: image.write_text("hello, this is text"), [], "not a TIFF"),
    "no image": (lambda image, _: image.unlink(), [], "not there"),
    "no pixel size": (
        lambda image, _: tifffile.imwrite(image, tifffile.imread(image), resolution=(72, 72)),
        [],
        "--pixel-size",
    ),
    "blank": (lambda image, _: tifffile.imwrite(image, 0 * tifffile.imread(image)), ["--pixel-size=0.08"], "blank"),
    "two channels": (
        lambda image, _: tifffile.imwrite(image, np.ones((3, 2, 99, 99), "u2"), imagej=True, metadata={"axes": "TCYX"}),
        [],
        "--channel",
    ),
    "no z step": (
        lambda image, _: tifffile.imwrite(
            image, tifffile.imread(image).reshape(4, 2, *tifffile.imread(image).shape[1:])
        ),
        ["--axes=TZYX", "--pixel-size=0.08"],
        "--z-step",
    ),
    "seed outside": (lambda _, seeds: seeds.write_text("spine,frame,y,x\n1,0,5,999"), [], "outside"),
    "seed in no frame": (lambda _, seeds: seeds.write_text("spine,frame,y,x\n1,8,5,9"), [], "frames are 0 to 7"),
    "seed twice": (lambda _, seeds: seeds.write_text("spine,frame,y,x\n1,0,5,9\n1,1,6,9"), [], "two seeds"),
    "missing column": (lambda _, seeds: seeds.write_text("spine,frame,y\n1,0,5"), [], "no column x"),
    "text for a number": (lambda _, seeds: seeds.write_text("spine,frame,y,x\n1,0,top,9"), [], "Line 2"),
    "spreadsheet error": (lambda _, seeds: seeds.write_text("spine,frame,y,x\n#REF!,0,5,9"), [], "#REF!"),
    "ambiguous comma": (lambda _, seeds: seeds.write_text("spine;frame;y;x\n1;0;12,345;9"), [], "thousands"),
    "a billion particles": (None, ["--particles=1000000000"], "2 to 4096"),
    "pixel size in nm": (None, ["--pixel-size=80"], "cannot show spines"),
    "pixel size with a unit": (None, ["--pixel-size=80nm"], "Give µm"),
    "misspelt setting": (None, ["--set=blurr=0.1"], "Did you mean blur"),
    "unknown option": (None, ["--fast"], "--fast"),
}


@pytest.mark.parametrize("name", INVALID_INPUTS)
def test_invalid_input_gives_a_short_error_and_no_output(run_command, input_files, tmp_path, name):
    corrupt_inputs, options, expected_message = INVALID_INPUTS[name]
    if corrupt_inputs:
        corrupt_inputs(*input_files)
    status, message = run_command(
        "track", input_files[0], "--seeds", input_files[1], "--out", tmp_path / "out", *options
    )
    assert status != 0
    assert expected_message in message
    assert len(message.strip().splitlines()) <= 2
    assert not (tmp_path / "out").exists()


def test_wrong_source_type_is_reported(run_command, tmp_path):
    assert "is a project" in run_command("track", tmp_path / "work.spinetrace", "--out", tmp_path / "out")[1]
    assert "--project" in run_command("plot", tmp_path, "volume", "--out", tmp_path / "volume.svg")[1]


def test_input_is_never_overwritten(run_command, input_files, tmp_path):
    image = input_files[0].rename(tmp_path / "labels.tif")
    original_bytes = image.read_bytes()
    assert "one of the inputs" in run_command("track", image, "--seeds", input_files[1], "--out", tmp_path)[1]
    assert image.read_bytes() == original_bytes


@pytest.mark.parametrize(
    "data",
    [
        b"spine,frame,y,x\n1,0,5.5,9\n",
        b"\xef\xbb\xbfSpine; Frame ;Y;X\r\n1;0;5,5;9\r\n;;;\r\n",
        "Expérience 3\n\nx\tnote\ty\tframe\tspine\n\n9\tgroß\t5.5\t0\t1\n".encode("cp1252"),
        'spine,frame,y,x,\n"1","0","5,5","9",\n'.encode("utf-16"),
    ],
)
def test_seed_table_is_read_in_any_encoding_and_dialect(tmp_path, data):
    (tmp_path / "seeds.csv").write_bytes(data)
    assert read_seeds(tmp_path / "seeds.csv").to_dict("records") == [{"spine": 1, "frame": 0, "y": 5.5, "x": 9}]


def test_times_file_fills_the_seconds_column(input_files, tmp_path):
    (tmp_path / "times.csv").write_text(
        "frame,minutes\n" + "".join(f"{frame},{frame * frame}\n" for frame in reversed(range(8)))
    )
    assert list(read_times(tmp_path / "times.csv").seconds[:3]) == [0, 60, 240]
    result = spinetrace.track(*input_files, method="static", times=tmp_path / "times.csv")
    assert result.measurements.seconds.max() == 49 * 60


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byteorder": ">"},
        {"compression": "lzw"},
        {"bigtiff": True},
        {"imagej": True},
        {"ome": True},
        {"imagej": True, "truncate": True},
        "by frame",
    ],
    ids=str,
)
def test_every_tiff_layout_gives_the_same_frames(small_series, tmp_path, options):
    path = tmp_path / "stack.tif"
    if options == "by frame":
        for frame in small_series.frames:
            tifffile.imwrite(path, frame, append=True)
    else:
        tifffile.imwrite(path, small_series.frames, metadata={"axes": "TYX"}, **options)
    np.testing.assert_array_equal(open_image(ImageSource(path)).frames, small_series.frames)


def test_channel_is_selected_from_a_file_or_an_array(small_series, tracked_result, input_files):
    two_channels = np.stack([small_series.frames[::-1], small_series.frames], axis=1)
    tifffile.imwrite(input_files[0], two_channels, photometric="minisblack")
    for image in (input_files[0], two_channels):
        result = spinetrace.track(image, input_files[1], pixel_size=0.08, axes="TCYX", channel=1)
        np.testing.assert_array_equal(result.labels, tracked_result.labels)


def test_rois_match_the_labels_and_formulas_are_escaped(make_project, tmp_path):
    project = make_project()
    ring = np.ones((9, 12), bool)
    ring[3:6, 3:6] = ring[:, 9] = False
    edits.redraw_masks(project, {(1, 2): Patch(2, 3, ring)})
    edits.set_exclusion(project, 2, "=1+1")
    result = Result(project)
    export_result(result, plan_export(tmp_path, ["rois"], []))
    labels = np.zeros_like(result.labels)
    for roi in roifile.roiread(tmp_path / "RoiSet.zip"):
        assert roi.name.endswith(f"frame{roi.position - 1:04d}")
        rasterize_roi(roi).paint_label(labels[roi.position - 1], int(roi.name[5:8]))
    np.testing.assert_array_equal(labels, result.labels)
    assert set(pd.read_csv(tmp_path / "measurements.csv").excluded.dropna()) == {"'=1+1"}
