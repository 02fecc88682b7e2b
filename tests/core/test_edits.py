"""Manual corrections, and their undo and redo."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spinetrace
from spinetrace import InputError
from spinetrace.analysis.label_frames import ProbabilityFrames
from spinetrace.analysis.results import Result
from spinetrace.analysis.review import sort_unchecked_by_confidence
from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.measure.experiment import Experiment
from spinetrace.core.numerics.patch import Patch
from spinetrace.datasets.series import Recipe, simulate
from spinetrace.io.projects import ProjectSnapshot, open_project
from spinetrace.project import edits, identity_edits
from spinetrace.project.project import Project


def get_true_mask(simulation, spine, frame):
    return Patch.from_mask(simulation.labels[frame] == spine)


def assert_results_equal(actual, expected):
    np.testing.assert_array_equal(actual.labels, expected.labels)
    pd.testing.assert_frame_equal(actual.measurements, expected.measurements, check_exact=True)
    assert get_seed_positions(actual) == get_seed_positions(expected)
    assert actual.state.exclusions == expected.state.exclusions
    assert actual.state.pending == expected.state.pending
    np.testing.assert_equal(actual.state.drawn_shafts, expected.state.drawn_shafts)


def get_seed_positions(result):
    return {spine: (seed.frame, seed.position.y_px, seed.position.x_px) for spine, seed in result.state.seeds.items()}


def test_anchors_are_preserved_and_improve_adjacent_frames(compute_mean_dice):
    simulation = simulate(Recipe(frames=7, photons=15, random_seed=7))
    anchors = simulation.labels * (np.arange(7) == 3)[:, None, None]
    unanchored = spinetrace.track(simulation.frames, simulation.seeds, pixel_size=simulation.pixel_size)
    anchored = spinetrace.track(simulation.frames, simulation.seeds, pixel_size=simulation.pixel_size, anchors=anchors)
    np.testing.assert_array_equal(anchored.labels[3], anchors[3])
    unanchored_dice = compute_mean_dice(unanchored.labels[[2, 4]], simulation.labels[[2, 4]])
    anchored_dice = compute_mean_dice(anchored.labels[[2, 4]], simulation.labels[[2, 4]])
    assert anchored_dice > unanchored_dice + 0.02
    assert set(anchored.measurements.dropna(subset="edited").frame) == {3}


def test_anchors_need_no_seeds_and_are_measured_like_tracked_masks(small_series, tracked_result):
    anchored = spinetrace.track(small_series.frames, pixel_size=small_series.pixel_size, anchors=tracked_result.labels)
    expected_intensities = [
        segmentation.measurement.total_intensity
        for _, segmentation in sorted(tracked_result.state.segmentations.items())
    ]
    np.testing.assert_allclose(anchored.measurements.intensity, expected_intensities, rtol=1e-4, equal_nan=False)
    assert (anchored.measurements.plain_sum > 0).all()
    np.testing.assert_array_equal(anchored.measurements.plain_sum, tracked_result.measurements.plain_sum)
    assert (anchored.measurements.volume / tracked_result.measurements.volume).mean() == pytest.approx(1, abs=0.01)


def test_correction_recovers_a_spine_seeded_on_the_wrong_head(small_series, make_project, compute_mean_dice):
    project = make_project()
    edits.delete_spines(project, [1, 3])
    wrong_head = small_series.truth.query("spine == 3 and frame == 0").iloc[0]
    edits.add_seeds(project, {1: Seed(0, Position.from_yx(wrong_head.y, wrong_head.x))})
    project.run_pending_jobs()
    edits.redraw_masks(project, {(1, 3): get_true_mask(small_series, 1, 3)})
    project.run_pending_jobs()
    expected_labels = small_series.labels[2:] == 1
    assert compute_mean_dice(Result(project).labels[2:], expected_labels) > 0.85


def test_stimulus_stays_in_its_frame_after_recalibration_and_undo(make_project):
    project = make_project()
    for frame in (2, 3):
        edits.set_experiment(project, Experiment.from_options(stimulus=frame))
    project.configure(series=project.series.recalibrate(times=30.0 * np.arange(8)))
    assert project.state.experiment.stimulus == 1.5
    project.undo()
    assert project.state.experiment.stimulus == 1


def test_retracking_preserves_edited_frames(small_series, make_project):
    project = make_project()
    edits.redraw_masks(project, {(1, 2): Patch(3, 3, np.ones((9, 9), bool))})
    project.run_pending_jobs()
    edits.accept_segmentations(project, 2, range(3, 6))
    edits.mark_frames(project, 3, [6], "absent")
    edits.mark_frames(project, 4, [1], "unobservable")
    edited = Result(project)
    project.configure(settings=spinetrace.Settings(method="static", random_seed=4))
    project.track_all_spines()
    project.run_pending_jobs()
    retracked = Result(project)
    is_edited = edited.measurements.edited.notna()
    # Positions along the dendrite depend on the first frame, which is tracked again.
    columns = edited.measurements.columns.drop(["position", "path_distance", "neighbour_distance"])
    pd.testing.assert_frame_equal(retracked.measurements[is_edited][columns], edited.measurements[is_edited][columns])
    for row in edited.measurements[is_edited].itertuples():
        np.testing.assert_array_equal(retracked.labels[row.frame] == row.spine, edited.labels[row.frame] == row.spine)
    assert is_edited.sum() == 6
    assert (retracked.measurements[is_edited].query("spine == 2").volume > 0).tolist() == [True] * 3
    assert not np.array_equal(retracked.labels, edited.labels)


def test_edit_during_a_job_is_preserved_and_measured(small_series, make_project):
    project = make_project()
    project.track_all_spines()
    job = project.create_next_job()
    mask = get_true_mask(small_series, 2, 5)
    for update_index, update in enumerate(job.run(preview_frame_count=8)):
        project.apply_job_update(job, update)
        if update_index == 2:
            edits.redraw_masks(project, {(2, 5): mask})
            edits.delete_spines(project, [4])
    project.finish_job(job)
    project.run_pending_jobs()
    assert project.state.segmentations[2, 5].mask is mask
    assert project.state.segmentations[2, 5].measurement.unpooled_volume_px > 0
    assert set(Result(project).labels.ravel()) == {0, 1, 2, 3}
    assert not project.state.pending


def test_swap_survives_retracking(make_project, tracked_result, compute_mean_dice):
    project = make_project()
    identity_edits.swap_spines(project, 1, 2, 4)
    expected_labels = tracked_result.labels.copy()
    expected_labels[4:] = np.array([0, 2, 1, 3, 4])[expected_labels[4:]]
    np.testing.assert_array_equal(Result(project).labels, expected_labels)
    project.track_all_spines()
    project.run_pending_jobs()
    assert compute_mean_dice(Result(project).labels, expected_labels) > 0.93


def test_split_then_merge_restores_the_spine(make_project, tracked_result):
    project = make_project()
    new_spine = identity_edits.split_spine(project, 2, 5)
    table = Result(project).measurements
    assert list(table[table.spine == new_spine].state) == ["absent"] * 5 + ["present"] * 3
    assert list(table[table.spine == 2].state) == ["present"] * 5 + ["absent"] * 3
    identity_edits.merge_spines(project, 2, new_spine, 5)
    np.testing.assert_array_equal(Result(project).labels, tracked_result.labels)
    assert project.spines == [1, 2, 3, 4]


def test_excluded_spine_has_rows_without_measurements(make_project):
    project = make_project()
    edits.set_exclusion(project, 3, "on an axon")
    rows = Result(project).measurements.query("spine == 3")
    assert set(rows.excluded) == {"on an axon"}
    assert rows.volume.isna().all()
    assert Result(project).measurements.query("spine != 3").volume.notna().all()
    assert {spine for spine, _ in sort_unchecked_by_confidence(project.state)} == {1, 2, 4}


def test_drawn_shaft_replaces_the_detected_shaft_and_follows_the_drift(small_series, make_project, compute_mean_dice):
    project = make_project()
    detected_lines = [project.series_model.get_centre_lines(frame)[0] for frame in (2, 7)]
    drawn_line = detected_lines[0][np.argsort(detected_lines[0][:, 1])][:60:12] + np.array([1.5, 0])
    edits.redraw_shafts(project, 2, [drawn_line])
    project.run_pending_jobs()
    (line,) = project.series_model.get_centre_lines(7)
    assert len(line) < 0.6 * len(detected_lines[1])
    assert np.linalg.norm(line[:, None] - detected_lines[1], axis=2).min(1).mean() < 1
    assert compute_mean_dice(Result(project).labels, small_series.labels * (small_series.labels == 1)) > 0.8


def test_probability_is_high_inside_and_low_far_outside(make_project, tracked_result):
    probability = ProbabilityFrames(make_project())[3]
    assert probability[tracked_result.labels[3] > 0].mean() > 0.7
    assert probability[tracked_result.labels[3] == 0].mean() < 0.02
    assert ((probability > 0.2) & (probability < 0.8)).any()


SPINE = st.integers(1, 5)
FRAME = st.integers(0, 7)
COORDINATE = st.integers(10, 85)
SQUARE = st.builds(Patch, COORDINATE, COORDINATE, st.integers(1, 14).map(lambda side: np.ones((side, side), bool)))
STEPS = st.one_of(
    st.tuples(
        st.just(edits.add_spine),
        st.builds(Seed, FRAME, st.builds(Position.from_yx, COORDINATE.map(float), COORDINATE.map(float))),
    ),
    st.tuples(
        st.just(edits.redraw_masks),
        st.dictionaries(st.tuples(SPINE, FRAME), SQUARE | st.none(), min_size=1, max_size=2),
    ),
    st.tuples(st.just(edits.delete_spines), st.tuples(SPINE)),
    st.tuples(st.just(edits.accept_segmentations), SPINE, st.lists(FRAME, max_size=3)),
    st.tuples(
        st.just(edits.mark_frames), SPINE, st.lists(FRAME, max_size=3), st.sampled_from(["absent", "unobservable"])
    ),
    st.tuples(st.just(edits.set_exclusion), SPINE, st.none() | st.text(max_size=5)),
    st.tuples(st.sampled_from([identity_edits.swap_spines, identity_edits.merge_spines]), SPINE, SPINE, FRAME),
    st.tuples(st.just(identity_edits.split_spine), SPINE, FRAME),
    st.tuples(
        st.just(edits.redraw_shafts),
        FRAME,
        st.lists(COORDINATE.map(lambda y: np.array([[y, 0], [50, 120]])), max_size=1),
    ),
    st.tuples(
        st.sampled_from(
            [Project.undo, Project.redo, Project.run_pending_jobs, Project.run_pending_jobs, Project.track_all_spines]
        )
    ),
)


def test_random_edits_can_be_saved_undone_and_redone(small_series, make_project):
    accepted_actions = set()

    @settings(max_examples=60)
    @given(steps=st.lists(STEPS, min_size=3, max_size=10))
    def check_edit_sequence(steps):
        project = make_project()
        project.frame_cache_bytes = 10**8
        initial_result = Result(project)
        for action, *arguments in steps:
            previous_log_length = len(project.log)
            try:
                action(project, *arguments)
            except InputError:
                assert len(project.log) == previous_log_length
            if len(project.log) > previous_log_length:
                accepted_actions.add(action)
        final_result = Result(project)

        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "work.spinetrace"
            ProjectSnapshot.from_project(project, None).write_file(path)
            reopened_project, _ = open_project(path, small_series.frames)
        assert_results_equal(Result(reopened_project), final_result)
        assert reopened_project.log == project.log

        undo_count = sum(1 for _ in iter(project.undo, None))
        assert_results_equal(Result(project), initial_result)
        for _ in range(undo_count):
            project.redo()
        assert_results_equal(Result(project), final_result)

    check_edit_sequence()
    # The round trips hold trivially for an edit that is always rejected.
    assert accepted_actions >= {
        edits.accept_segmentations,
        edits.add_spine,
        edits.delete_spines,
        edits.mark_frames,
        identity_edits.merge_spines,
        edits.redraw_masks,
        edits.redraw_shafts,
        edits.set_exclusion,
        identity_edits.split_spine,
        identity_edits.swap_spines,
    }


def test_deleting_a_spine_removes_its_number_from_the_stimulated_spines(make_project):
    project = make_project()
    edits.set_experiment(project, Experiment(3, (2, 4)))
    seed = project.state.seeds[4]
    edits.delete_spines(project, [4])
    assert edits.add_spine(project, seed) == 4
    assert project.state.experiment.stimulated == (2,)
    project.undo()
    project.undo()
    assert project.state.experiment.stimulated == (2, 4)
