"""Z-stacks, sessions days apart, unusual pixel formats, and detection without seeds."""

import logging

import dask.array
import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from scipy.spatial.distance import cdist

import spinetrace
from spinetrace.core.image.series import Series
from spinetrace.datasets.series import Recipe, simulate
from spinetrace.io.priors import load_builtin_prior
from spinetrace.project.project import Project

SECONDS_PER_DAY = 86400


def track_simulation(simulation, frames=None, seeds=None, **options):
    frames = simulation.frames if frames is None else frames
    seeds = simulation.seeds if seeds is None else seeds
    options.setdefault("pixel_size", simulation.pixel_size)
    return spinetrace.track(frames, seeds, **options)


def test_spine_is_tracked_in_its_slab_despite_an_overlying_dendrite(small_series, make_z_stacks, compute_mean_dice):
    depths = [2, 2.5, 4, 3, 2, 3, 4, 3]
    overlying_frames = 2 * np.roll(small_series.frames, 16, axis=1) - 100
    stack = make_z_stacks(small_series.frames, depths) + make_z_stacks(overlying_frames, np.add(depths, 7))
    result = track_simulation(small_series, stack, small_series.seeds.assign(z=2), axes="TZYX", z_step=1)
    stack_dice = compute_mean_dice(result.labels.max(1), small_series.labels)
    projection_dice = compute_mean_dice(track_simulation(small_series, stack.max(1)).labels, small_series.labels)
    assert stack_dice > 0.85
    assert projection_dice < stack_dice - 0.15
    table = result.measurements
    np.testing.assert_allclose(table.z, np.take(depths, table.frame), atol=0.6)
    for frame, depth in zip(result.labels, depths, strict=True):
        assert np.abs(np.flatnonzero(frame.any((1, 2))) - depth).max() <= 1.5
    matched = table.merge(small_series.truth, on=["spine", "frame"])
    assert (matched.volume_x / matched.volume_y).groupby(matched.spine).std().max() < 0.1


def test_a_spine_that_leaves_the_stack_is_unobservable(small_series, make_z_stacks):
    stack = make_z_stacks(small_series.frames, [3, 2, 0.5, -2, -5, -2.5, 1, 2], slices=7)
    states = track_simulation(small_series, stack, axes="TZYX", z_step=1).measurements.groupby("frame").state.agg(set)
    assert states[4] == {"unobservable"}
    assert states[7] == {"present"}
    assert "absent" not in set().union(*states)


def test_anchors_in_a_stack_are_preserved_exactly(small_series, make_z_stacks):
    stack = make_z_stacks(small_series.frames[:3], [4, 4, 5])
    anchors = np.zeros(stack.shape, np.uint16)
    anchors[1, 4] = small_series.labels[1]
    anchors[1, 5] = ndimage.grey_erosion(small_series.labels[1], 3)
    result = spinetrace.track(stack, anchors=anchors, pixel_size=small_series.pixel_size, axes="TZYX", z_step=1)
    np.testing.assert_array_equal(result.labels[1], anchors[1])
    assert set(result.measurements.state) == {"present"}


@pytest.fixture(scope="module")
def session_simulation():
    """Four imaging sessions. Spine 5 is lost after the second."""
    recipe = Recipe(frames=4, height=22, width=26, pixel_size=0.1, spines=14, lives={5: range(2)}, random_seed=5)
    return simulate(recipe)


def warp_sessions(simulation, rotations_degrees):
    """Return the frames and labels with each later session rotated, deformed and dimmed."""
    y, x = np.indices(simulation.frames.shape[1:]) - np.array([110, 130])[:, None, None]
    frames = simulation.frames.astype(np.float32)
    labels = simulation.labels.copy()
    for frame, angle in enumerate(np.radians(rotations_degrees), 1):
        deformation = 6 * np.sin(x / 70 + frame)
        source_y = 118 + y * np.cos(angle) - x * np.sin(angle) + deformation
        source_x = 125 + y * np.sin(angle) + x * np.cos(angle) - deformation
        warped = ndimage.map_coordinates(frames[frame], (source_y, source_x), order=1, cval=107)
        frames[frame] = 100 + (warped - 100) * 0.6**frame
        labels[frame] = ndimage.map_coordinates(labels[frame], (source_y, source_x), order=0)
    return frames, labels


@pytest.mark.parametrize("rotations_degrees", [(8, -6, 12), (90, 100, -60)])
def test_rotated_and_deformed_sessions_are_registered(session_simulation, compute_mean_dice, rotations_degrees):
    frames, labels = warp_sessions(session_simulation, rotations_degrees)
    result = track_simulation(session_simulation, frames, times=np.arange(4) * 2 * SECONDS_PER_DAY)
    assert compute_mean_dice(result.labels, labels) > 0.8
    absent_rows = result.measurements.query("state == 'absent'")
    assert absent_rows[["spine", "frame"]].to_numpy().tolist() == [[5, 2], [5, 3]]


def test_failed_registration_is_reported_and_corrected_by_landmarks(session_simulation, compute_mean_dice, caplog):
    simulation = session_simulation
    zoomed = [
        ndimage.zoom(images[1], 1.6, order=0)[60:280, 70:330] for images in (simulation.frames, simulation.labels)
    ]
    frames = np.stack([simulation.frames[0], zoomed[0]])
    times = [0, SECONDS_PER_DAY]
    with caplog.at_level(logging.WARNING):
        unregistered = track_simulation(simulation, frames, times=times)
    assert "Frame 1 matches no earlier frame" in caplog.text
    assert set(unregistered.measurements.query("frame == 1").state) == {"unobservable"}
    repeated_table = track_simulation(
        simulation, frames[[0, 1, 1]], times=[0, SECONDS_PER_DAY, 2 * SECONDS_PER_DAY]
    ).measurements
    assert set(repeated_table.query("frame == 2").state) == {"unobservable"}
    landmarks = simulation.truth.query("frame < 2 and spine in (4, 7, 10)").rename(columns={"spine": "landmark"})
    landmarks.loc[landmarks.frame == 1, ["y", "x"]] = landmarks.loc[landmarks.frame == 1, ["y", "x"]] * 1.6 - [60, 70]
    registered_rows = track_simulation(simulation, frames, times=times, landmarks=landmarks).measurements.query(
        "frame == 1 and 4 <= spine <= 10"
    )
    assert [zoomed[1][round(row.y), round(row.x)] for row in registered_rows.itertuples()] == list(range(4, 11))


def test_elapsed_steps_increase_with_the_frame_interval():
    series = Series(np.zeros((4, 40, 40)), 0.1, [0, 60, 3 * 3600, 4 * SECONDS_PER_DAY])
    elapsed = [series.get_elapsed_steps(frame, frame + 1) for frame in range(3)]
    assert elapsed[0] < 1 < elapsed[1] < elapsed[2]


def test_non_square_pixels_give_the_same_masks_and_volumes(small_series, tracked_result, compute_mean_dice):
    seeds = small_series.seeds.assign(y=small_series.seeds.y / 2 - 0.25)
    frames = (small_series.frames[:, ::2] + small_series.frames[:, 1::2]) / 2
    result = track_simulation(
        small_series, frames, seeds, pixel_size=(2 * small_series.pixel_size, small_series.pixel_size)
    )
    assert compute_mean_dice(result.labels.repeat(2, axis=1), small_series.labels) > 0.83
    assert (result.measurements.volume / tracked_result.measurements.volume).median() == pytest.approx(1, abs=0.04)


def test_result_is_independent_of_dtype_and_array_type(small_series, tracked_result):
    signed_frames = small_series.frames.astype(np.int16) - 500
    for frames in (
        signed_frames,
        small_series.frames.astype(float),
        dask.array.from_array(small_series.frames, chunks=(1, 50, 50)),
    ):
        np.testing.assert_array_equal(
            track_simulation(small_series, frames, small_series.seeds.round()).labels, tracked_result.labels
        )


def test_detection_finds_a_late_spine_and_no_debris_or_bouton():
    simulation = simulate(Recipe(frames=12, height=16, lives={3: range(6, 12)}, random_seed=8))
    y, x = np.indices(simulation.frames.shape[1:]) * simulation.pixel_size
    axon = 25 * np.exp(-((y - 1.5) ** 2) / 0.08) * (1 + 5 * np.exp(-((x - 8) ** 2) / 0.3))
    frames = simulation.frames + axon + 200 * np.exp(-((y - 14.5) ** 2 + (x - 5) ** 2) / 0.2)
    table = spinetrace.track(frames, pixel_size=simulation.pixel_size).measurements.query("state == 'present'")
    for frame in (0, 11):
        detected_positions, true_positions = (
            rows[rows.frame == frame][["y", "x"]] for rows in (table, simulation.truth)
        )
        assert len(detected_positions) == len(true_positions)
        assert cdist(true_positions, detected_positions).min(1).max() * simulation.pixel_size < 0.4


def test_detection_can_be_restricted_to_one_dendrite(small_series):
    frames = np.concatenate([small_series.frames[:3], small_series.frames[:3, ::-1]], axis=1)
    project = Project(Series(frames, small_series.pixel_size), spinetrace.Settings(), load_builtin_prior())
    line = min(project.series_model.get_centre_lines(0), key=lambda line: line[:, 0].mean())
    assert len(project.detect_spines()) == 8
    assert [seed.position.y_px < 100 for seed in project.detect_spines((0, line[::10] + 3))] == [True] * 4


@pytest.mark.parametrize("encoding", ["instances", "classes", "probability", "bytes"])
def test_tracking_starts_from_an_imported_segmentation(small_series, compute_mean_dice, encoding):
    labels = small_series.labels[2]
    probability = ndimage.gaussian_filter((labels > 0).astype(float), 1)
    shaft = (small_series.frames[2] > 220) & (labels == 0)
    segmentations = {
        "instances": labels,
        "classes": (labels > 0) + 2 * shaft,
        "probability": probability,
        "bytes": (255 * probability).astype("u1"),
    }
    result = spinetrace.track(
        small_series.frames, start=segmentations[encoding], start_frame=2, pixel_size=small_series.pixel_size
    )
    assert result.measurements.spine.nunique() == 4
    assert compute_mean_dice(result.labels > 0, small_series.labels > 0) > 0.87
    if encoding == "instances":
        assert compute_mean_dice(result.labels, small_series.labels) > 0.87


def test_invalid_landmarks_and_seed_depths_are_rejected(small_series, make_z_stacks):
    with pytest.raises(spinetrace.InputError, match="outside the series"):
        track_simulation(small_series, landmarks=pd.DataFrame({"landmark": [1], "frame": [99], "y": [3], "x": [3]}))
    with pytest.raises(spinetrace.InputError, match="slices are 0 to 11"):
        track_simulation(
            small_series,
            make_z_stacks(small_series.frames[:1], [3]),
            small_series.seeds.assign(z=40),
            axes="TZYX",
            z_step=1,
        )


@pytest.mark.parametrize(("side_px", "pixel_size"), [(400, 0.35), (100, 0.5)])
def test_sparse_wide_field_is_registered(small_series, side_px, pixel_size):
    zoom = small_series.pixel_size / pixel_size
    corner = side_px // 3
    blurred = ndimage.gaussian_filter(small_series.frames[:2].astype(float), (0, 0.4 / zoom, 0.4 / zoom))
    dendrite = ndimage.zoom(blurred, (1, zoom, zoom), order=1)
    intensity = np.full((2, side_px, side_px), np.median(dendrite))
    intensity[:, corner : corner + dendrite.shape[1], corner : corner + dendrite.shape[2]] = dendrite
    intensity[1] = np.roll(intensity[1], 3, axis=1)
    seeds = small_series.seeds.assign(y=corner + small_series.seeds.y * zoom, x=corner + small_series.seeds.x * zoom)
    table = track_simulation(
        small_series, np.random.default_rng(0).poisson(intensity), seeds, pixel_size=pixel_size
    ).measurements
    assert "unobservable" not in set(table.state)
    assert table.groupby("spine").x.diff().median() == pytest.approx(3, abs=0.6)
