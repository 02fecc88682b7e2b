"""The effect of marks, dendritic segments and edits on counts and measurements."""

import numpy as np
import pandas as pd
import pytest

import spinetrace
from spinetrace import Days, InputError
from spinetrace.analysis.results import Result
from spinetrace.core.frames.series_model import SeriesModel
from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.image.series import Series
from spinetrace.core.measure.experiment import Experiment
from spinetrace.core.numerics.patch import Patch
from spinetrace.datasets.series import Recipe, simulate
from spinetrace.datasets.stacks import StackRecipe, simulate_stacks
from spinetrace.io.projects import ProjectSnapshot, open_project
from spinetrace.project import edits, identity_edits, segment_edits, turnover_edits
from spinetrace.project.marks import build_mark_segmentations, parse_mark_table
from spinetrace.project.project import Project


@pytest.fixture
def project(make_project):
    """Four spines that were clicked in frame 0 of eight."""
    project = make_project()
    project.frame_cache_bytes = 10**8
    return project


@pytest.fixture(scope="module")
def crowded_result():
    """The result for touching spines, some of them seeded in the last frame."""
    simulation = simulate(Recipe(frames=3, spines=10, width=9, height=8, pixel_size=0.1))
    seeds = simulation.truth.query("frame == 2 * (spine % 3 == 0)")[["spine", "frame", "y", "x"]]
    return spinetrace.track(simulation.frames, seeds, pixel_size=0.1)


def find_other_spine(project, spine):
    return max(
        other_spine
        for other_spine, segmentation in project.state.get_frame_segmentations(1).items()
        if other_spine != spine and segmentation.measurement and segmentation.measurement.unpooled_volume_px > 0
    )


def get_shaft_points(project, *fractions, frame=0):
    line = project.series_model.get_centre_lines(frame)[0]
    line = line[line[:, 1].argsort()]
    return tuple(Seed(frame, Position.from_yx(*line[round(fraction * (len(line) - 1))])) for fraction in fractions)


@pytest.mark.parametrize("action", ["confirm 1", "mark 1 0 unobservable", "mark 2 3 new", "unlink 3 4", "link 1 0 2 1"])
def test_edit_does_not_change_whether_gains_were_sought(project, small_series, action, tmp_path):
    Days(project).do(action)
    ProjectSnapshot.from_project(project, None).write_file(tmp_path / "edited.spinetrace")
    rates = Result(open_project(tmp_path / "edited.spinetrace", small_series.frames)[0]).tables()["turnover"]
    assert rates[["gained", "gain_rate", "turnover"]].isna().all(axis=None)


def test_gains_are_counted_after_an_explicit_search(project):
    review = Days(project)
    review.do("mark 2 3 new")
    review.do("gains sought")
    assert review.result.tables()["turnover"].gained.sum() == 1
    review.remove(2)
    assert review.result.tables()["turnover"].gained[1:].tolist() == [0] * 7
    review.undo()
    review.undo()
    assert not project.state.gains_sought


@pytest.mark.parametrize(
    "apply_edit",
    [
        lambda project, spine: None,
        lambda project, spine: edits.delete_spines(project, [spine]),
        lambda project, spine: edits.mark_frames(project, spine, [1], "absent"),
        lambda project, spine: turnover_edits.link_spines(project, (spine, 0), (find_other_spine(project, spine), 1)),
        lambda project, spine: turnover_edits.unlink_spine(project, spine, 1),
        lambda project, spine: identity_edits.swap_spines(project, spine, find_other_spine(project, spine), 1),
        lambda project, spine: (
            edits.accept_segmentations(project, spine, [0, 1]) or edits.mark_frames(project, spine, [2], "absent")
        ),
        lambda project, spine: edits.redraw_masks(
            project, {(spine, 1): Patch.from_mask(np.roll(Result(project).labels[1] == spine, 2, axis=1))}
        ),
    ],
    ids=["none", "delete", "absent", "link", "unlink", "swap", "accept", "redraw"],
)
def test_remeasuring_after_an_edit_changes_nothing(crowded_result, apply_edit):
    project = Project(crowded_result.series, crowded_result.settings, crowded_result.prior, crowded_result.state.copy())
    project.frame_cache_bytes = 10**8
    neighbour_intensities = crowded_result.measurements.groupby("spine").neighbour_light.min(skipna=False)
    assert neighbour_intensities.max() > 0
    apply_edit(project, int(neighbour_intensities.idxmax()))
    project.run_pending_jobs()
    columns = ["volume", "reference", "neighbour_light", "aperture_factor"]
    expected = Result(project).measurements[columns]
    edits.remeasure_spines(project)
    project.run_pending_jobs()
    pd.testing.assert_frame_equal(Result(project).measurements[columns], expected, rtol=2e-3, atol=1e-4)


def test_edit_cannot_put_two_spines_on_one_head(project):
    head = project.state.segmentations[2, 3]
    with pytest.raises(InputError, match="spine 1 would be on the head of spine 2"):
        turnover_edits.set_spine_position(project, 1, Seed(3, Position.from_yx(head.position.y_px, head.position.x_px)))
    new_spine = turnover_edits.unlink_spine(project, 2, 3)
    with pytest.raises(InputError, match=f"on the head of spine {new_spine}"):
        turnover_edits.set_spine_state(project, 2, 5, "present")


def test_repeated_marks_count_once_and_conflicting_marks_are_an_error(project, small_series):
    marks = small_series.truth[["spine", "frame", "y", "x"]]
    repeated = pd.concat([marks.query("spine == 2 and frame < 5").assign(spine=9, x=lambda rows: rows.x + 1), marks])
    assert sorted(parse_mark_table(repeated, project.series)) == [1, 2, 3, 4]
    conflicting = pd.concat([repeated, pd.DataFrame([(9, 6, 5, 5)], columns=marks.columns)])
    with pytest.raises(InputError, match="9 and 2 are marked on one head in frame 0"):
        parse_mark_table(conflicting, project.series)


def test_frame_without_marks_is_unobservable(project, small_series, caplog):
    marks = small_series.truth.query("frame not in (2, 7) and (spine != 1 or frame < 5)")
    segmentations = build_mark_segmentations(project, parse_mark_table(marks, project.series))
    assert "".join(segmentations[1, frame].state[0] for frame in range(8)) == "ppuppaau"
    assert "no marks in frame 2, 7" in caplog.text


def test_dendrite_without_marks_in_a_frame_is_unobservable(crowded_result):
    frames = np.concatenate([crowded_result.series.frames] * 2, axis=1)
    upper = crowded_result.measurements.query("state == 'present'")[["spine", "frame", "y", "x"]]
    lower = upper.query("frame != 1").assign(spine=upper.spine + 10, y=upper.y + frames.shape[1] / 2)
    project = Project(Series(frames, 0.1), crowded_result.settings, crowded_result.prior)
    segmentations = build_mark_segmentations(
        project, parse_mark_table(pd.concat([upper, lower.dropna()]), project.series)
    )
    states = {(spine > 10, segmentation.state) for (spine, frame), segmentation in segmentations.items() if frame == 1}
    assert {state for is_lower, state in states if is_lower} == {"unobservable"}
    assert (False, "present") in states


def test_segment_length_counts_overlaps_once(project):
    ends = get_shaft_points(project, 0.1, 0.9)
    expected_length = segment_edits.trace_stretches(project, {1: ends})[1].length
    for points in (ends + get_shaft_points(project, 0.5), ends + get_shaft_points(project, 0.12, 0.88, frame=1)):
        segment = segment_edits.trace_stretches(project, {1: points})[1]
        assert segment.length == pytest.approx(expected_length, abs=0.3)
        assert segment.centre_line_grid[0, 1] < segment.centre_line_grid[-1, 1]
    halves = segment_edits.trace_stretches(
        project, {1: get_shaft_points(project, 0.1, 0.53), 2: get_shaft_points(project, 0.47, 0.9)}
    )
    assert halves[1].length + halves[2].length == pytest.approx(expected_length)


def test_every_table_has_segment_coordinates(project):
    edits.set_experiment(project, Experiment(3, (1,)))
    expected_distances = Result(project).tables()["plasticity"].distance
    segment_edits.set_stretches(project, {7: get_shaft_points(project, 0.9, 0.3)})
    tables = Result(project).tables()
    expected = tables["measurements"].drop_duplicates("spine")[["dendrite", "position"]].to_numpy(float)
    assert np.isnan(expected[0]).all()
    assert expected[1:, 0].tolist() == [7] * 3
    for name in ("plasticity", "fates"):
        np.testing.assert_array_equal(tables[name][["dendrite", "position"]].to_numpy(float, na_value=np.nan), expected)
    pd.testing.assert_series_equal(tables["plasticity"].distance, expected_distances)


def test_out_of_focus_background_beside_a_row_of_heads_is_not_a_shaft():
    """A shaft fitted there would subtract half of the heads' intensity, depending on the number of empty slices."""
    recipe = StackRecipe(
        days=(0, 4),
        size=(14, 11, 22),
        z_step=0.5,
        loss_rate=0,
        axons=0,
        movement=0,
        photons=150,
        density=1,
        random_seed=3,
    )
    simulation = simulate_stacks(recipe)
    series = Series(simulation.frames[:, ::2], 0.12, simulation.times, z_step=1)
    assert len(SeriesModel(series, {}, {}).templates[0].shafts.tubes) == 1
