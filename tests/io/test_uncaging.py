import numpy as np
import pandas as pd
import pytest
import tifffile
from click.testing import CliRunner
from scipy import ndimage

import spinetrace
from spinetrace.cli import command_group
from spinetrace.io.exports import export_result, plan_export
from spinetrace.io.times import make_even_times
from spinetrace.plotting.plots import make_plot
from spinetrace.study.sheet import read_rows


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("uncaging")


@pytest.fixture(scope="module")
def result(directory, small_series):
    """In the second channel, the surroundings of spine 2 are three times as bright in frame 4."""
    intensity = small_series.frames - 100.0
    sensor = 0.5 * intensity
    sensor[4] += intensity[4] * ndimage.binary_dilation(small_series.labels[4] == 2, iterations=3)
    pixels = (100 + np.stack([intensity, sensor], 1)).astype(np.float32)
    tifffile.imwrite(directory / "two.tif", pixels, imagej=True, metadata={"axes": "TCYX"})
    options = {
        "pixel_size": small_series.pixel_size,
        "channel": 0,
        "frame_interval": "30 s",
        "stimulus": 2,
        "stimulated": "2",
    }
    return spinetrace.track(directory / "two.tif", small_series.seeds, **options, project=directory / "work.spinetrace")


def test_second_channel_change_is_measured_and_plotted_from_the_project(result, directory):
    changes = result.tables()["change"].set_index(["spine", "frame"])
    assert changes.time[2, 4] == 0
    assert changes.channel1_ratio_dff[2, 4] == pytest.approx(2, abs=0.8)
    assert changes.channel1_dff[2, 4] > 1 > 0.5 > changes.channel1_dff.drop((2, 4)).abs().max()
    with make_plot("channel1_dff", result).open_figure() as figure:
        (curve,) = [line for line in figure.axes[0].lines if line.get_gid() == "2"]
        assert curve.get_xydata()[4].tolist() == [2, changes.channel1_dff[2, 4]]
    for name, exit_code in (("channel1_dff", 0), ("state", 0), ("summed", 0), ("calcium", 1)):
        arguments = ["plot", f"{directory}/work.spinetrace", name, "--spine=2", f"--out={directory}/{name}.svg"]
        invocation = CliRunner().invoke(command_group, arguments)
        assert invocation.exit_code == exit_code
    assert "Channel 1 ΔF/F₀" in (directory / "channel1_dff.svg").read_text("utf-8")
    assert "background" in (directory / "summed.svg").read_text("utf-8")
    assert "channel1_ratio" in str(invocation.exception)


def test_change_plot_includes_spines_without_a_second_channel_value(small_series, tmp_path):
    pixels = np.stack([small_series.frames, np.zeros_like(small_series.frames)], 1)
    tifffile.imwrite(tmp_path / "two.tif", pixels, imagej=True, metadata={"axes": "TCYX"})
    options = {"pixel_size": small_series.pixel_size, "channel": 0, "stimulus": 2, "stimulated": "2"}
    result = spinetrace.track(tmp_path / "two.tif", small_series.seeds, frame_interval="30 s", **options)
    assert result.tables()["change"].channel1_dff.isna().all()
    with make_plot("change", result).open_figure() as figure:
        assert "stimulated (1)" in [line.get_label() for line in figure.axes[0].lines]


def test_figure_has_correct_scale_bar_timestamps_and_means(result, small_series, tracked_result):
    with make_plot("figure", result).open_figure() as figure:
        graph, *tiles = sorted(figure.axes, key=lambda axes: len(axes.images))
        assert [tile.get_title() for tile in tiles] == ["−2 min", "−0.5 min", "0 min", "+0.5 min", "+1 min", "+1.5 min"]
        assert len({tile.images[0].get_clim() for tile in tiles}) == 1
        field_width_um = tiles[-1].images[0].get_array().shape[1] * small_series.pixel_size
        assert np.ptp(tiles[-1].lines[0].get_xdata()) * field_width_um == pytest.approx(1)
        (mean,) = [line for line in graph.lines if line.get_label() == "Stimulated (n = 1)"]
        assert mean.get_ydata() == pytest.approx(100 * result.tables()["change"].query("spine == 2").change.to_numpy())
    with pytest.raises(spinetrace.InputError, match="needs the time of the stimulus"):
        make_plot("figure", tracked_result)


@pytest.mark.parametrize("is_stack", [False, True])
def test_nwb_is_valid_and_contains_the_masks_and_traces(is_stack, result, stack_file, small_series, tmp_path):
    pynwb = pytest.importorskip("pynwb", reason="h5py has no build for Python 3.15")
    path = tmp_path / "results.nwb"
    result = spinetrace.track(stack_file, small_series.seeds) if is_stack else result
    export_result(result, plan_export(tmp_path, "nwb", []))
    assert not pynwb.validate(path=path)
    with pynwb.NWBHDF5IO(path) as stream:
        module = stream.read().processing["ophys"]
        labels = np.zeros_like(result.labels)
        for row in module["ImageSegmentation"]["outlines"].to_dataframe().itertuples():
            mask = row.voxel_mask if is_stack else row.pixel_mask
            labels[row.frame][tuple(mask[axis] for axis in "zyx"[not is_stack :])] = row.spine
        assert np.array_equal(labels, result.labels)
        extra_traces = {"volume_um3"} if is_stack else {f"channel1_{name}" for name in ("volume", "intensity", "ratio")}
        assert set(module["Fluorescence"].roi_response_series) == {"volume", "intensity", *extra_traces}
        trace = module["Fluorescence"]["volume"]
        assert trace.rois[:].spine.tolist() == [1, 2, 3, 4]
        assert result.measurements.volume.notna().any()
        assert np.array_equal(trace.data[:].T.ravel(), result.measurements.volume, equal_nan=True)
        assert trace.get_timestamps()[1] == (1 if is_stack else 30)


def test_frame_interval_is_parsed_from_text():
    interval_texts = [30, "0,5 s", "2min", " 1.5 Hours", "4 d", "250 ms", "1 week"]
    assert [make_even_times(text, 2)[1] for text in interval_texts] == [30, 0.5, 120, 5400, 345600, 0.25, 604800]
    for text in ("0", -3, "2 µm", "soon", "nan"):
        with pytest.raises(spinetrace.InputError, match="frame interval cannot be"):
            make_even_times(text, 2)


TIMESTAMPS = pd.date_range("2024-01-01", periods=2, freq="90s")


@pytest.mark.parametrize(
    "times", [TIMESTAMPS, TIMESTAMPS.to_numpy(), list(TIMESTAMPS.tz_localize("UTC")), TIMESTAMPS - TIMESTAMPS[0]]
)
def test_times_and_spines_may_be_pandas_values(small_series, times):
    options = {"times": times, "stimulus": np.int64(1), "stimulated": small_series.seeds.spine.iloc[0]}
    result = spinetrace.track(
        small_series.frames[:2], small_series.seeds[:1], pixel_size=small_series.pixel_size, **options
    )
    assert result.measurements.seconds.tolist() == [0, 90]
    assert result.tables()["change"][["time", "role"]].to_numpy().tolist() == [[-1, "stimulated"], [0.5, "stimulated"]]


def test_sheet_command_lists_images_and_skips_exported_results(tmp_path, small_series):
    prairie_names = [f"wt/m2/T-001/T-001_Cycle00001_Ch2_00000{plane}.ome.tif" for plane in (1, 2)]
    for name in ("wt/m1/a.tif", "wt/m1/._a.tif", "+drug/007/b.TIF", "c.nd2", "notes.txt", "a.png", *prairie_names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    spinetrace.track(
        small_series.frames[:1], small_series.seeds, pixel_size=small_series.pixel_size, out=tmp_path / "wt/m1"
    )
    arguments = ["sheet", str(tmp_path), f"--out={tmp_path}/sheet.csv"]
    assert CliRunner().invoke(command_group, arguments).exit_code == 0
    sheet = pd.DataFrame([row.cells for row in read_rows(tmp_path / "sheet.csv")])
    assert sheet[["image", "group", "animal"]].to_numpy().tolist() == [
        ["c.nd2", "", ""],
        ["+drug/007/b.TIF", "+drug", "007"],
        ["wt/m1/a.tif", "wt", "m1"],
        ["wt/m2/T-001", "wt", "m2"],
    ]
    assert "exists" in str(CliRunner().invoke(command_group, arguments).exception)
