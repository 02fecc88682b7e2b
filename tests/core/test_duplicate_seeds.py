"""Duplicate seeds on one spine are merged. Seeds of distinct spines are not."""

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

import spinetrace
from spinetrace.analysis.results import Result
from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.image.series import Series
from spinetrace.io.priors import load_builtin_prior
from spinetrace.project import edits, identity_edits
from spinetrace.project.duplicate_seeds import merge_duplicate_seeds
from spinetrace.project.project import Project
from spinetrace.project.seed_registration import register_seeds
from spinetrace.project.state import ProjectState

PIXEL_SIZE = 0.1  # µm
HEAD_ROW = 24


def create_project(frames, seeds, pixel_size=PIXEL_SIZE, **calibration):
    series = Series(frames, pixel_size, **calibration)
    project = Project(series, spinetrace.Settings(), load_builtin_prior(), ProjectState(seeds))
    project.track_all_spines()
    return project


def render_frames(head_columns_by_frame):
    """Return a horizontal shaft with two fixed spines, and a spine above it at each of a frame's columns."""
    rows, columns = np.indices((64, 96))
    frames = []
    for head_columns in head_columns_by_frame:
        image = 1.0 * (np.abs(rows - 38) <= 4)
        for row, column in [(52, 15), (52, 80), *((HEAD_ROW, column) for column in head_columns)]:
            image = np.maximum(image, 0.3 * ((columns == column) & ((rows - row) * (rows - 38) < 0)))
            image = np.maximum(image, np.hypot(rows - row, columns - column) <= 3)
        frames.append(ndimage.gaussian_filter(image, 1.4))
    return np.random.default_rng(0).poisson(150 * np.array(frames) + 5).astype(np.uint16)


def get_true_seed(simulation, spine, frame):
    head = simulation.truth.set_index(["spine", "frame"]).loc[spine, frame]
    return Seed(frame, Position.from_yx(head.y, head.x))


def test_registered_seeds_follow_the_drift(small_series):
    shifted = np.roll(small_series.frames[1], (6, -9), (0, 1))
    seeds = {spine: get_true_seed(small_series, spine, 0) for spine in (2, 3)}
    project = create_project(np.stack([small_series.frames[0], shifted]), seeds, small_series.pixel_size)
    for spine, position in register_seeds(project.series_model, seeds, 1).items():
        head = get_true_seed(small_series, spine, 1)
        assert position == pytest.approx((head.position.y_px + 6, head.position.x_px - 9), abs=2)


def test_duplicate_gives_a_warning_and_the_result_of_one_seed(small_series, tracked_result, caplog):
    duplicate = small_series.truth.query("spine == 2 and frame == 5").assign(spine=9)[small_series.seeds.columns]
    seeds = pd.concat([small_series.seeds.round(), duplicate])
    result = spinetrace.track(
        small_series.frames, seeds, pixel_size=small_series.pixel_size, stimulus=3, stimulated=[9]
    )
    np.testing.assert_array_equal(result.labels, tracked_result.labels)
    assert result.experiment.stimulated == (2,)
    assert "Merged spine 9 into spine 2" in caplog.text


@pytest.mark.parametrize("frames", [(0, 0), (3, 0), (0, 1, 3)])
def test_seeds_on_one_head_are_merged(frames):
    seeds = {spine: Seed(frame, Position.from_yx(HEAD_ROW, 44 + spine % 2)) for spine, frame in enumerate(frames, 1)}
    project = create_project(render_frames([[45]] * 4), seeds)
    assert len(merge_duplicate_seeds(project)) == len(frames) - 1
    assert project.spines == [1]


@pytest.mark.parametrize(
    ("head_columns_by_frame", "second_frame", "second_column"),
    [
        ([[45, 52]] * 3, 2, 52),
        ([[45, 51]] * 3, 0, 51),
        ([[45]] * 2 + [[]] * 3 + [[45]] * 2, 5, 45),
        ([[45]] * 2 + [[51]] * 2, 2, 51),
    ],
    ids=["neighbours", "touching_in_one_frame", "born_where_one_was_lost", "replaced_by_a_neighbour"],
)
def test_distinct_spines_are_kept(head_columns_by_frame, second_frame, second_column):
    seeds = {
        1: Seed(0, Position.from_yx(HEAD_ROW, 45)),
        2: Seed(second_frame, Position.from_yx(HEAD_ROW, second_column)),
    }
    project = create_project(render_frames(head_columns_by_frame), seeds)
    merge_duplicate_seeds(project)
    assert project.spines == [1, 2]


@pytest.mark.parametrize(("seed_depths", "expected_spines"), [((3, 4), [1]), ((3, 6), [1, 2])])
def test_depth_separates_spines_of_a_stack(make_z_stacks, seed_depths, expected_spines):
    planes = render_frames([[45]]) + 100
    stack = make_z_stacks(planes, [3], slices=10) + make_z_stacks(planes, [6.5], slices=10)
    seeds = {spine: Seed(0, Position.from_yx(HEAD_ROW, 45, z)) for spine, z in enumerate(seed_depths, 1)}
    project = create_project(stack, seeds, z_step=1.0)
    merge_duplicate_seeds(project)
    assert project.spines == expected_spines


def test_merge_keeps_the_edited_spine():
    project = create_project(
        render_frames([[45]] * 4),
        {1: Seed(0, Position.from_yx(HEAD_ROW, 45)), 2: Seed(2, Position.from_yx(HEAD_ROW, 45))},
    )
    edits.mark_frames(project, 2, [3], "unobservable")
    merge_duplicate_seeds(project)
    assert project.spines == [2]
    assert project.state.segmentations[2, 3].state == "unobservable"


def test_merge_applies_to_all_frames_by_default(make_project, tracked_result):
    project = make_project()
    later_spine = identity_edits.split_spine(project, 2, 5)
    identity_edits.merge_spines(project, later_spine, 2)
    assert project.spines == [1, 3, 4, later_spine]
    np.testing.assert_array_equal(Result(project).labels == later_spine, tracked_result.labels == 2)
