"""Turnover across days: marks, dendritic segments, fates and the actions of the Days view."""

import io
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import spinetrace
from spinetrace import Days, InputError
from spinetrace.analysis.fates import TimeAxis, build_cohort_survival_table, build_fates_table
from spinetrace.analysis.turnover import build_events_table, build_turnover_tables
from spinetrace.cli import command_group
from spinetrace.core.measure.experiment import Experiment
from spinetrace.core.measure.spine_classes import apply_user_classes
from spinetrace.plotting.plots import make_plot
from spinetrace.project import edits, identity_edits
from spinetrace.project.project import Project

STATE_LETTERS = {"present": "P", "absent": "A", "unobservable": "U"}


def get_state_sequences(days):
    """Return one letter of `STATE_LETTERS` per frame, by spine."""
    states_by_spine = days.result.measurements.groupby("spine").state
    return {spine: "".join(map(STATE_LETTERS.get, states)) for spine, states in states_by_spine}


def build_state_table(*sequences):
    states_by_letter = {letter: state for state, letter in STATE_LETTERS.items()}
    rows = [
        (spine, frame, states_by_letter[letter])
        for spine, sequence in enumerate(sequences, 1)
        for frame, letter in enumerate(sequence)
    ]
    return pd.DataFrame(rows, columns=["spine", "frame", "state"]).assign(dendrite=1, position=0.0)


def track_stacks(stacks, **options):
    return spinetrace.track(
        stacks.frames, axes="TZYX", pixel_size=stacks.pixel_size, z_step=stacks.z_step, times=stacks.times, **options
    )


@pytest.fixture
def days(marked_project_path):
    return Days.open(marked_project_path)


@pytest.fixture
def centre_line(days):
    """The dendrite's centre line on the first day, from left to right."""
    line = days.project.series_model.get_centre_lines(0, days.project.series.slice_count // 2)[0]
    return line[line[:, 1].argsort()]


@pytest.fixture
def stable_spines(days):
    return [spine for spine, sequence in get_state_sequences(days).items() if sequence == "PPPP"]


def test_marks_determine_turnover_and_measurement_positions(days, day_marks):
    is_marked = pd.crosstab(day_marks.spine, day_marks.frame).to_numpy() > 0
    tables = days.result.tables()
    gains = (is_marked[:, 1:] & ~is_marked[:, :-1]).sum(0)
    losses = (is_marked[:, :-1] & ~is_marked[:, 1:]).sum(0)
    assert gains.any()
    assert losses.any()
    assert tables["turnover"][["gained", "lost"]][1:].T.to_numpy().tolist() == [gains.tolist(), losses.tolist()]
    assert tables["survival"].survival.to_numpy() == pytest.approx(is_marked[is_marked[:, 0]].mean(0), abs=1e-4)
    matched = day_marks.merge(tables["measurements"], on=["spine", "frame"])
    assert (matched.volume > 0).all()
    assert np.hypot(matched.y_x - matched.y_y, matched.x_x - matched.x_y).median() < 2
    assert not days.list_review_items()


def test_marks_are_read_from_a_semicolon_csv_with_decimal_commas(day_stacks, tmp_path):
    first_seed = day_stacks.seeds.query("frame == 0").iloc[0].round(1)
    coordinates = f"{first_seed.y};{first_seed.x}".replace(".", ",")
    path = tmp_path / "marks.csv"
    path.write_text(f"Spine;Frame;Y;X;State;note\n7;0;{coordinates};;big\n7;1;;; Unobservable;\n7;2;NA;NA;absent;\n")
    table = track_stacks(day_stacks, marks=path).measurements
    assert table.state.tolist() == ["present", "unobservable", "absent", "unobservable"]  # frame 3 has no row
    assert table.volume.notna().tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"marks": [(1, 0, 20, 20), (1, 0, 30, 30)]}, "Spine 1 has two marks in frame 0"),
        ({"marks": [(1, 0, 20, 900)]}, "mark of spine 1.* outside the image"),
        ({"marks": [(1, 9, 20, 20)]}, "is in frame 9"),
        ({"marks": [(0, 0, 20, 20)]}, "cannot have the number 0"),
        ({"marks": [(1, 0, 20, 20)], "seeds": [(1, 0, 20, 20)]}, "cannot go with seeds"),
        ({"stretch": [(1, 0, 2, 20), (1, 0, 2, 90)]}, "an end on no dendrite"),
        ({"stretch": [(1, 0, 40, 20)]}, "lacks an end"),
        ({"stretch": [(1, 0, 40, 20), (1, 0, 40, 900)]}, "outside the image"),
    ],
)
def test_invalid_marks_and_segments_are_rejected(day_stacks, tmp_path, options, message):
    tables = {
        name: pd.DataFrame(rows, columns=["dendrite" if name == "stretch" else "spine", "frame", "y", "x"])
        for name, rows in options.items()
    }
    with pytest.raises(InputError, match=message):
        track_stacks(day_stacks, out=tmp_path / "out", **tables)
    assert not (tmp_path / "out").exists()


def test_batch_sheet_accepts_marks_and_segments(marked_project_path, day_marks, centre_line, tmp_path):
    day_marks.to_csv(tmp_path / "marks.csv", index=False)
    pd.DataFrame(centre_line[[5, -5]], columns=["y", "x"]).assign(dendrite=9, frame=0).to_csv(tmp_path / "ends.csv")
    row = {
        "image": marked_project_path.with_suffix(".tif"),
        "marks": "marks.csv",
        "stretch": "ends.csv",
        "min protrusion": 0,
    }
    pd.DataFrame([row]).to_csv(tmp_path / "sheet.csv", index=False)
    tables = spinetrace.batch(tmp_path / "sheet.csv", tmp_path / "study", workers=1).tables
    assert tables["turnover"].present.tolist() == day_marks.groupby("frame").size().tolist()
    assert set(tables["cohorts"].dendrite) == {9}


def test_density_uses_the_3d_length_of_the_segment(small_series, make_z_stacks, make_project):
    """The plane is tilted, so that z increases by 0.5 µm per µm in x."""
    columns = np.arange(small_series.frames.shape[2])
    pixel_size = small_series.pixel_size
    depths = 3 + 0.5 * columns * pixel_size
    stack = np.concatenate([make_z_stacks(small_series.frames[:2, :, [x]], [depths[x]] * 2) for x in columns], axis=3)
    line = make_project().series_model.get_centre_lines(0)[0]
    ends = pd.DataFrame(line[[15, -15]], columns=["y", "x"]).assign(dendrite=4, frame=0)
    projected_length = np.hypot(*np.diff(line[15:-14], axis=0).T).sum() * pixel_size
    result = spinetrace.track(stack, small_series.seeds, pixel_size=pixel_size, z_step=1, axes="TZYX", stretch=ends)
    counts = result.tables()["turnover"]
    assert counts.dendrite.tolist() == [4, 4]
    assert counts.length[0] == pytest.approx(np.hypot(projected_length, 0.5 * np.ptp(ends.x) * pixel_size), rel=0.04)
    assert counts.density[0] == pytest.approx(counts.present[0] / counts.length[0], abs=1e-3)


def test_only_protruding_spines_on_the_segment_are_counted(days, centre_line):
    days.stretch(2, 0, *centre_line[5], *centre_line[len(centre_line) // 2])
    table = days.result.measurements.query("frame == 0 and state == 'present'")
    is_off_segment = table.uncounted == "off the stretch"
    assert 0 < is_off_segment.sum() < len(table)
    assert table.x[is_off_segment].min() > table.x[~is_off_segment].max() - 10
    assert days.result.tables()["turnover"].present[0] == table.uncounted.isna().sum() > 0
    days.project.configure(settings=spinetrace.Settings(min_protrusion=3))
    first_day = days.result.tables()["turnover"].iloc[0]
    assert first_day[["present", "left_out", "density"]].tolist() == [0, (~is_off_segment).sum(), 0]
    with pytest.raises(InputError, match="overlap"):
        days.stretch(3, 0, *centre_line[5], *centre_line[-5])
    days.undo()
    assert "uncounted" not in days.result.measurements


def test_user_class_overrides_the_predicted_class_in_its_frame():
    table = build_state_table("PP", "PP").assign(excluded=None, class_probability=0.8, **{"class": "thin"})
    table = apply_user_classes(table, {(2, 1): "stubby"})
    assert table["class"].tolist() == ["thin", "thin", "thin", "stubby"]
    assert table.class_probability.tolist() == [0.8, 0.8, 0.8, 1.0]


def test_fates_and_cohort_survival():
    table = build_state_table("PPPPP", "PPPAA", "APAAA", "APPPP", "AAPPA", "AAAPU", "UPPPP")
    time_axis = TimeAxis(np.arange(5) * 4.0, "days", 8)
    assert build_fates_table(table, time_axis).fate.tolist() == [
        "stable",
        "lost",
        "transient",
        "new",
        "transient",
        "new",
        "stable",
    ]
    curves = {
        cohort: rows.survival.tolist()
        for cohort, rows in build_cohort_survival_table(table, time_axis).groupby("cohort")
    }
    assert curves["new"] == pytest.approx([1, 2 / 3, 1 / 3, 1 / 3], abs=1e-4)
    assert curves["transient"] == [1, 0.5, 0]
    assert curves["persistent"] == [1, 1, 1, 0.75, 0.75]


@pytest.mark.parametrize(
    ("frame", "annotation", "expected_states"),
    [(2, "new", "AAPP"), (1, "lost", "PAAA"), (1, "unobservable", "PUPP"), (2, "absent", "PPAP")],
)
def test_user_state_survives_undo_redo_and_retracking(days, stable_spines, frame, annotation, expected_states):
    original = days.result.measurements
    days.mark(stable_spines[0], frame, annotation)
    assert get_state_sequences(days)[stable_spines[0]] == expected_states
    days.undo()
    pd.testing.assert_frame_equal(days.result.measurements, original)
    days.redo()
    days.project.track_all_spines()
    assert get_state_sequences(days)[stable_spines[0]] == expected_states


def test_unlink_adds_a_loss_and_a_gain_and_link_reverts_them(days, stable_spines):
    spine = stable_spines[0]
    original = days.result.measurements
    event_count = len(days.result.tables()["events"])
    new_spine = days.unlink(spine, 2)
    assert (get_state_sequences(days)[spine], get_state_sequences(days)[new_spine]) == ("PPAA", "AAPP")
    assert len(days.result.tables()["events"]) == event_count + 2
    assert days.link(new_spine, 2, spine, 1) == spine
    columns = ["spine", "state", "y", "x", "volume"]
    pd.testing.assert_frame_equal(days.result.measurements[columns], original[columns])


def test_event_is_checked_only_if_both_of_its_days_are_fixed():
    table = build_state_table("PPA", "PUA", "APP", "AAP").assign(presence=1.0)
    table["edited"] = pd.Series(list("".join(["-xx", "x-x", "x--", "--x"]))).map({"x": "marked"})
    assert build_events_table(table).checked.tolist() == [True, True, False, False]
    rates, _ = build_turnover_tables(table, 3, {1: 10.0})
    assert rates[["gained_checked", "lost_checked"]][1:].to_numpy().tolist() == [[0, 0], [0, 2]]
    assert build_turnover_tables(table, 3, {1: 10.0}, gains_sought=False)[0].gained_checked.isna().all()


def test_link_transfers_the_stimulus(days, stable_spines):
    new_spine = days.unlink(stable_spines[0], 2)
    edits.set_experiment(days.project, Experiment.from_options(stimulus=1, stimulated=[new_spine]))
    days.link(new_spine, 2, stable_spines[0], 1)
    assert days.result.experiment.stimulated == (stable_spines[0],)


def test_linking_two_present_spines_swaps_their_later_days(days, stable_spines):
    first_spine, second_spine = stable_spines[:2]
    original_x = days.result.measurements.set_index(["spine", "frame"]).x
    days.link(first_spine, 1, second_spine, 2)
    linked_x = days.result.measurements.set_index(["spine", "frame"]).x
    assert linked_x[first_spine].tolist() == [*original_x[first_spine][:2], *original_x[second_spine][2:]]
    assert linked_x[second_spine].tolist() == [*original_x[second_spine][:2], *original_x[first_spine][2:]]


def test_missed_spine_is_queued_for_review_and_tracked_once_added(day_stacks):
    result = track_stacks(day_stacks)
    days = Days(Project(result.series, result.settings, result.prior, result.state))
    stable_rows = days.result.measurements.groupby("spine").filter(lambda rows: (rows.state == "present").all())
    spine = stable_rows.groupby("spine").confidence.min().idxmax()
    heads = stable_rows[stable_rows.spine == spine].set_index("frame")
    seed = days.project.state.seeds[spine]
    days.remove(spine)

    def is_in_review_queue():
        candidates = [item.candidate_seed for item in days.list_review_items() if item.candidate_seed]
        offsets = [candidate.position.yx_px - heads.loc[candidate.frame, ["y", "x"]] for candidate in candidates]
        return any(np.hypot(*offset) < 3 for offset in offsets)

    assert not is_in_review_queue()
    days.project.state.rejected_seeds.clear()
    assert is_in_review_queue()
    added_spine = days.add(seed.frame, *seed.position.to_yx())
    assert get_state_sequences(days)[added_spine] == "PPPP"
    error_probabilities = [item.error_probability for item in days.list_review_items()]
    assert error_probabilities == sorted(error_probabilities, reverse=True)
    days.confirm(added_spine)
    assert added_spine not in {item.spine for item in days.list_review_items()}


def test_merged_spines_of_a_stack_keep_the_voxels_of_both(days, stable_spines):
    target_spine, source_spine = stable_spines[:2]
    expected_voxels = np.isin(days.result.labels, (target_spine, source_spine))
    identity_edits.merge_spines(days.project, target_spine, source_spine)
    assert source_spine not in days.project.spines
    assert expected_voxels.any()
    assert (days.result.labels[expected_voxels] == target_spine).mean() > 0.95


def test_incrementally_updated_table_equals_the_rebuilt_table(days, stable_spines):
    assert days.spines.fates.count("stable") == len(stable_spines)
    for action in ("mark {0} 2 lost", "unlink {1} 1", "classify {0} thin", "remove {1}"):
        days.do(action.format(*stable_spines))
        pd.testing.assert_frame_equal(days.spines.measurements, days.result.measurements, check_dtype=False)


def test_figure_and_report_show_the_days_and_the_segment(days, centre_line, tmp_path):
    days.stretch(1, 0, *centre_line[5], *centre_line[-5])
    figure = make_plot("days", days.result).encode_figure("svg").decode()
    assert all(text in figure for text in ("Day 12", "µm", "persistent"))
    days.save(out=tmp_path, also="report")
    assert f"counted on {days.result.stretches[1].length:.1f} µm" in (tmp_path / "report.html").read_text("utf-8")


def test_figure_has_a_separate_arrowhead_for_each_event(days):
    events = days.result.tables()["events"]
    with make_plot("days", days.result).open_figure() as figure:
        panels = [axes for axes in figure.axes if axes.images]
        assert sorted(patch.get_gid() for axes in panels for patch in axes.patches) == sorted(events.event)
        for axes in panels:
            paths = [patch.get_path() for patch in axes.patches]
            assert not any(first.intersects_path(second) for first, second in combinations(paths, 2))
        assert not any(line.get_gid() == "bar" for axes in panels for line in axes.lines)
        assert "Survival of the first day's spines" in [axes.get_ylabel() for axes in figure.axes]
        texts = [text.get_text() for axes in figure.axes for text in axes.texts]
        assert f"Gains and losses checked by a person: {len(events)} of {len(events)}." in texts


def test_days_command_saves_edits_to_a_copy(marked_project_path, stable_spines, centre_line, tmp_path):
    original_bytes = marked_project_path.read_bytes()
    copy_path = tmp_path / "copy.spinetrace"
    ends = [*centre_line[5], *centre_line[-5]]
    actions = [
        f"mark {stable_spines[0]} 3 lost",
        f"classify {stable_spines[1]} Filopodia 1",
        f"stretch 1 0 {' '.join(map(str, ends))}",
    ]
    options = [
        f"--project={copy_path}",
        f"--out={tmp_path / 'out'}",
        "--also=tables",
        *(f"--do={action}" for action in actions),
    ]
    invocation = CliRunner().invoke(command_group, ["days", str(marked_project_path), *options], catch_exceptions=False)
    assert pd.read_csv(io.StringIO(invocation.stdout), index_col="spine").fate[stable_spines[0]] == "lost"
    assert marked_project_path.read_bytes() == original_bytes
    assert set(pd.read_csv(tmp_path / "out" / "cohorts.csv").cohort) >= {"new", "persistent"}
    result = Days.open(copy_path).result
    assert list(result.stretches) == [1]
    classes = result.measurements.query(f"spine == {stable_spines[1]}")["class"]
    assert (classes == "filopodium").tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("melt 1", "no action named"),
        ("link {0} 1", "Write it as: link SPINE FRAME"),
        ("link {0} 1 {1} 1", "same day"),
        ("unlink {0} 0", "after its first"),
        ("mark {0} 0 new", "first day"),
        ("mark {0} 9 lost", "no frame 9"),
        ("mark 999 1 absent", "no spine 999"),
        ("classify {0} huge", "no class named"),
        ("add 0 nan 4", "outside the image"),
        ("confirm {0} 9", "no frame 9"),
        ("dismiss 9 4 4", "frame 9"),
    ],
)
def test_invalid_action_is_rejected_without_an_edit(days, stable_spines, action, message):
    with pytest.raises(InputError, match=message):
        days.do(action.format(*stable_spines))
    assert not days.project.can_undo
