"""Acquisition artifacts in raw data are corrected, and clean data are not changed."""

import numpy as np
import pytest
import roifile
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import spinetrace
from spinetrace.analysis.scoring import Scoring
from spinetrace.core.errors import InputError
from spinetrace.core.image.corrections.options import CorrectionOptions
from spinetrace.core.image.corrections.summary import describe_methods
from spinetrace.core.image.series import Series
from spinetrace.datasets.series import Recipe, simulate
from spinetrace.io.images import ImageSource, open_image
from spinetrace.io.projects import open_project

SLICE_SHIFTS_PX = {3: (6, -5), 5: (-4, 7)}
IRREGULAR_DEPTHS = 0.3, 1.1, 2.6, 3.0, 4.4, 6.1, 6.5, 7.9, 9.8, 10.3, 11.5, 13.4, 14.0, 15.0


def add_scan_offset(frames, offset_px):
    disturbed = frames.copy()
    for parity, shift in enumerate((-offset_px / 2, offset_px / 2)):
        shifts = (0,) * (frames.ndim - 1) + (shift,)
        disturbed[..., parity::2, :] = ndimage.shift(frames[..., parity::2, :], shifts, order=1, mode="nearest")
    return disturbed


def move_slices(stack):
    """Return a copy of (..., Z, Y, X) `stack` with `SLICE_SHIFTS_PX` applied."""
    moved = stack.copy()
    for z, shift in SLICE_SHIFTS_PX.items():
        moved[..., z, :, :] = ndimage.shift(
            stack[..., z, :, :], (0,) * (stack.ndim - 3) + shift, order=0, mode="mirror"
        )
    return moved


def track_frames(simulation, frames, **options):
    return spinetrace.track(frames, simulation.seeds.round(), pixel_size=simulation.pixel_size, **options)


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@pytest.fixture(scope="module")
def stack(small_series, make_z_stacks):
    """One stack of 9 slices, in focus at slice 4."""
    return make_z_stacks(small_series.frames[:1], [4], slices=9)


def test_clean_data_are_read_bit_for_bit(small_series, stack):
    sparse_frames = np.random.default_rng(0).poisson(np.maximum(small_series.frames - 110.0, 3) / 30).astype("u1")
    for frames in (small_series.frames, sparse_frames, stack):
        series = Series(frames, small_series.pixel_size, z_step=1.0)
        for index, frame in enumerate(frames):
            assert_array_equal(np.reshape(series.corrector.read_planes(index), frame.shape), frame, strict=True)
    assert describe_methods(series).startswith("Tested for and not found: bidirectional scan offset, motion between")


@pytest.mark.parametrize("offset_px", [-7.0, 1.6, 4.3])
def test_scan_offset_is_recovered_in_each_frame(small_series, offset_px):
    series = Series(add_scan_offset(small_series.frames, offset_px), small_series.pixel_size)
    offsets = [series.corrector.get_correction(index).scan_offset_px for index in range(len(series))]
    assert_allclose(offsets, offset_px, atol=0.25)


def test_scan_offset_may_differ_between_frames(small_series):
    frames = small_series.frames.copy()
    frames[3:] = add_scan_offset(frames[3:], 6)
    series = Series(frames, small_series.pixel_size)
    for index in (1, 5):
        assert_array_equal(series.read_plane(index, 0)[:, 3:-3], small_series.frames[index, :, 3:-3])


def test_labels_lie_on_the_offset_lines_and_can_be_measured_again(small_series, tracked_result, caplog):
    frames = add_scan_offset(small_series.frames, 6)
    result = track_frames(small_series, frames)
    assert "bidirectional scan was corrected (6.0 pixels in frames 0-7)" in caplog.text
    assert_allclose(result.measurements.volume, tracked_result.measurements.volume, rtol=0.05)
    assert compute_dice(result.labels > 0, add_scan_offset(tracked_result.labels, 6) > 0) > 0.95
    measured = spinetrace.measure(frames, result.labels, pixel_size=small_series.pixel_size)
    assert_array_equal(measured.labels, result.labels)
    assert_allclose(measured.measurements.area, result.measurements.area)


@pytest.mark.parametrize(
    ("rows", "columns", "counts"),
    [
        (np.arange(30, 38), slice(None), 40),
        (np.arange(30, 60, 2), slice(None), 120),
        (np.array([50]), slice(None), 120),
        (np.arange(10), slice(None), 120),
        (np.arange(20, 24), slice(40, None), 120),
        (np.arange(45, 55), slice(None), 60000),
    ],
    ids=["faint", "alternate", "single", "top", "partial", "saturated"],
)
def test_lit_lines_are_missing_and_can_be_kept(small_series, rows, columns, counts):
    frames = small_series.frames.copy()
    frames[2, rows, columns] = np.minimum(frames[2, rows, columns] + float(counts), 4095)
    series = Series(frames, small_series.pixel_size)
    missing_rows = np.flatnonzero(np.isnan(series.read_plane(2, 0)).all(1))
    assert set(rows) <= set(missing_rows) <= set(range(rows[0] - 2, rows[-1] + 3))
    uncorrected = series.recalibrate(corrections=CorrectionOptions(frozenset({"stimulation-light"})))
    assert_array_equal(uncorrected.read_plane(2, 0), frames[2])


def test_growth_in_a_lit_frame_keeps_its_size():
    simulation = simulate(Recipe(frames=4, height=8, width=10, pixel_size=0.08, spines=3, steps={1: (2, 3.0)}))
    frames = simulation.frames.copy()
    frames[2, 4:12] += 150
    expected = track_frames(simulation, simulation.frames).measurements.query("spine == 1").volume.to_numpy()
    actual = track_frames(simulation, frames).measurements.query("spine == 1").volume.to_numpy()
    assert expected[2] > 2 * expected[1]
    assert_allclose(actual, expected, rtol=0.05)


@pytest.mark.parametrize("baseline", [-98, 0, 30000])
@pytest.mark.parametrize("shape", ["rotation", "notch"])
def test_padding_is_missing_whatever_the_baseline(small_series, shape, baseline):
    is_data = ndimage.rotate(np.ones(small_series.frames.shape[1:]), 8, reshape=False, order=0) > 0
    if shape == "notch":
        is_data[:] = True
        is_data[:25, 40:70] = False
    frames = np.maximum(small_series.frames[:1].astype(int) + baseline, 0) * is_data
    is_missing = np.isnan(Series(frames, small_series.pixel_size).read_plane(0, 0))
    assert is_missing[~is_data].mean() > 0.99
    assert not is_missing[ndimage.binary_erosion(is_data, np.ones((11, 11)))].any()


def render_sloping_dendrite(head_depths):
    """Return one stack of 0.1 × 0.5 µm voxels, whose dendrite advances by 0.8 µm from slice to slice."""
    z, y, x = np.ogrid[:16, :100, :160]
    intensity = 5 + 200 * np.exp(-0.5 * (((y - 50) / 3) ** 2 + ((z - (x - 20) / 8) / 1.5) ** 2))
    for index, depth in enumerate(head_depths):
        squared_distances = (y - 50 - 9 * (-1) ** index) ** 2 + (x - 20 - 8 * depth) ** 2
        intensity = intensity + 150 * np.exp(-0.5 * (((z - depth) / 1.5) ** 2 + squared_distances / 6))
    return np.random.default_rng(0).poisson(intensity)[None].astype("u2")


@pytest.mark.parametrize("head_depths", [[], np.arange(0, 16, 0.7), IRREGULAR_DEPTHS], ids=["bare", "even", "uneven"])
def test_sloping_dendrite_is_not_straightened(head_depths):
    assert not Series(render_sloping_dendrite(head_depths), 0.1, z_step=0.5).corrector.get_correction(0).slice_shifts_px


def test_motion_of_a_sloping_dendrite_is_recovered():
    series = Series(move_slices(render_sloping_dendrite(IRREGULAR_DEPTHS)), 0.1, z_step=0.5)
    expected_px = [SLICE_SHIFTS_PX.get(z, (0, 0)) for z in range(16)]
    assert_allclose(series.corrector.get_correction(0).slice_shifts_px, expected_px, atol=1)


def test_moved_stack_is_exported_on_its_own_pixels_and_stored(small_series, make_z_stacks, tmp_path):
    frames = make_z_stacks(small_series.frames[:1], [3.3], slices=7)
    seeds = small_series.seeds.round().assign(z=3)
    options = {"pixel_size": small_series.pixel_size, "z_step": 1.0}
    expected = spinetrace.track(frames, seeds, axes="TZYX", **options)
    tifffile.imwrite(tmp_path / "moved.tif", move_slices(frames), imagej=True, metadata={"axes": "TZYX"})
    y, x = SLICE_SHIFTS_PX[3]
    moved_seeds = seeds.assign(y=seeds.y + y, x=seeds.x + x)
    outputs = {"out": tmp_path / "out", "also": "rois,report", "project": tmp_path / "moved.spinetrace"}
    result = spinetrace.track(tmp_path / "moved.tif", moved_seeds, axes="ZYX", **options, **outputs)
    assert_allclose(result.measurements.volume, expected.measurements.volume, rtol=0.1)
    assert_allclose(result.measurements[["y", "x"]], expected.measurements[["y", "x"]] + np.array([y, x]), atol=1)
    labels = tifffile.imread(tmp_path / "out" / "labels.tif")
    assert compute_dice(labels > 0, move_slices(expected.labels)[0] > 0) > 0.85
    for roi, head in zip(
        roifile.roiread(next((tmp_path / "out").glob("*.zip"))), result.measurements.itertuples(), strict=True
    ):
        rows, columns = np.nonzero(labels[3] == head.spine)
        assert roi.top <= rows.min() <= rows.max() < roi.bottom
        assert roi.left <= columns.min() <= columns.max() < roi.right
    assert "Slices were aligned to their neighbours (up to 0.6" in (tmp_path / "out" / "report.html").read_text("utf-8")
    project, _ = open_project(tmp_path / "moved.spinetrace")
    assert project.series.corrector.records == result.series.corrector.records
    marks = Scoring.from_result(result, "moved").present_marks
    assert_allclose(marks[["y", "x"]], result.measurements[["y", "x"]], atol=0.01)
    branches = spinetrace.Dendrites.open(tmp_path / "moved.spinetrace").list_branches()
    assert branches.start_y[0] == pytest.approx(result.tree.points_px[result.tree.root_indices[0], 1] + y, abs=0.5)


def test_repeats_are_registered_in_all_channels_and_a_breath_is_left_out(small_series, tmp_path):
    rng = np.random.default_rng(0)
    sharp = ndimage.gaussian_filter(small_series.frames[0] - 90.0, 0.7)
    scans = [ndimage.shift(sharp, shift, mode="nearest") for shift in ((0, 0), (5, -3), (0, 0), (-4, 6))]
    scans.insert(2, ndimage.gaussian_filter(sharp, 7))
    header = (
        "SI.hChannels.channelSave = [1 2]\nSI.hFastZ.enable = false\nSI.hStackManager.actualNumSlices = 2\n"
        "SI.hStackManager.enable = true\nSI.hStackManager.framesPerSlice = 5"
    )
    with tifffile.TiffWriter(tmp_path / "scan.tif", bigtiff=True) as file:
        for scan in (*scans, *[sharp] * 5):
            for gain in (1, 2):
                page = rng.poisson(gain * scan).astype("i2")
                file.write(page, software=header, description="frameTimestamps_sec = 0\n", metadata=None)
    image = open_image(ImageSource(tmp_path / "scan.tif", channel=0))
    series = Series(image.frames, small_series.pixel_size, z_step=1.0, other_channels=image.other_channels)
    assert series.corrector.get_correction(0).repeat_shifts_px == ((0, ((0, 0), (5, -3), None, (0, 0), (-4, 6))),)
    for channel, gain in ((None, 1), (1, 2)):
        residuals = (series.read_plane(0, 0, channel) - gain * sharp) / np.sqrt(gain * sharp)
        assert residuals.std() < 0.55  # the shot noise of 4 scans is 0.5
    assert_array_equal(series.read_plane(0, 1), image.frames[0, 1])
    assert "repeats left out: 1" in describe_methods(series)


def test_omitted_frames_are_unobservable_and_the_options_are_stored(
    small_series, input_files, tracked_result, tmp_path
):
    outputs = {"out": tmp_path / "out", "also": "report,overlay", "project": tmp_path / "cell.spinetrace"}
    result = spinetrace.track(*input_files, omit_frames="2, 5-6", skip_corrections="Padding, scan_offset", **outputs)
    table = result.measurements
    is_omitted = table.frame.isin([2, 5, 6])
    assert (table.state[is_omitted] == "unobservable").all()
    assert table.volume[is_omitted].isna().all()
    assert_allclose(table.volume[~is_omitted], tracked_result.measurements.volume[~is_omitted], rtol=0.1)
    report = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert "Not tested for: bidirectional scan offset, padding. The user excluded frames 2, 5-6." in report
    assert "matches no earlier frame" not in report
    options = open_project(tmp_path / "cell.spinetrace")[0].series.corrector.options
    assert options == CorrectionOptions(frozenset({"padding", "scan-offset"}), frozenset({2, 5, 6}))


def test_lost_spine_is_not_absent_in_an_omitted_frame():
    simulation = simulate(Recipe(frames=16, height=8, width=10, pixel_size=0.08, spines=2, lives={1: range(3)}))
    table = track_frames(simulation, simulation.frames, omit_frames="2-13").measurements
    assert table.query("spine == 1").state.tolist() == ["present"] * 2 + ["unobservable"] * 12 + ["absent"] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"omit_frames": [8]}, "from 0 to 7"),
        ({"omit_frames": "5-3"}, "from 0 to 7"),
        ({"omit_frames": -1}, "from 0 to 7"),
        ({"omit_frames": range(8)}, "leaves no frame"),
        ({"omit_frames": 0}, "spine 1 is in frame 0, which is omitted"),
        ({"skip_corrections": "blur"}, "blur.*any of: scan-offset"),
    ],
)
def test_invalid_options_are_rejected(small_series, options, message):
    with pytest.raises(InputError, match=message):
        track_frames(small_series, small_series.frames, **options)
