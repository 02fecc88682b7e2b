"""Guided scoring through `Days`: what each step shows, and what its answers do."""

from dataclasses import replace

import pytest
from click.testing import CliRunner

import spinetrace
from spinetrace import Days, InputError
from spinetrace.cli import command_group
from spinetrace.core.image.segmentation import Seed


def get_states(days, spine):
    """Return one letter per frame: Present, Absent or Unobservable."""
    table = days.spines
    return "".join(state[0].upper() for state in table.states[table.spines.index(spine)])


def get_head(days, spine, frame):
    return Seed(frame, days.project.state.segmentations[spine, frame].position)


def advance_to(days, frame, spine):
    """Accept steps until one shows `spine` in `frame`, and return it."""
    while (step := days.get_step()).frame != frame or spine not in step.spines:
        assert step.kind != "done"
        days.accept()
    return step


def set_tracked_states(days, spine, frames, state):
    """Simulate an error of the tracker."""
    segmentations = days.project.state.segmentations
    for frame in frames:
        segmentations[spine, frame] = replace(segmentations[spine, frame].replace_state(state), source="tracked")


@pytest.fixture
def days(unchecked_project_path):
    return Days.open(unchecked_project_path)


@pytest.fixture
def stable_spines(days):
    table = days.spines
    return [spine for spine, states in zip(table.spines, table.states, strict=True) if set(states) == {"present"}]


def test_each_event_is_asked_once_and_progress_survives_undo_and_reopening(days, tmp_path):
    events = days.result.tables()["events"]
    assert len(events) >= 3
    assert not events.checked.any()
    asked_events = []
    while (step := days.get_step()).kind != "done":
        table = step.table()
        asked_events += table.query("question in ('gain', 'loss')")[["spine", "frame", "question"]].values.tolist()
        days.accept()
        if (step.kind, step.frame) == ("day", 1):
            days.undo()
            assert days.get_step().table().equals(table)
            days.redo()
            days.save(tmp_path / "half.spinetrace")
            days = Days.open(tmp_path / "half.spinetrace")
            assert days.get_step().progress.frame_count == 2
    assert sorted(asked_events) == sorted(events[["spine", "frame", "event"]].values.tolist())
    tables = days.result.tables()
    assert tables["events"].checked.tolist() == [True] * len(events)
    assert tables["turnover"].lost_checked.equals(tables["turnover"].lost)


def test_answers_change_nothing_until_accepted_and_carry_to_later_days(days, stable_spines):
    false_spine, lost_spine, faint_spine = stable_spines[:3]
    set_tracked_states(days, faint_spine, [1, 2, 3], "absent")
    advance_to(days, 0, false_spine).reverse_answer(false_spine)
    assert false_spine in days.project.spines
    days.accept()
    assert false_spine not in days.project.spines
    advance_to(days, 1, faint_spine).reverse_answer(faint_spine)
    advance_to(days, 1, lost_spine).reverse_answer(lost_spine)
    days.accept()
    assert (get_states(days, lost_spine), get_states(days, faint_spine)) == ("PAAA", "PPUU")
    row = advance_to(days, 2, faint_spine).table().set_index("spine").loc[faint_spine]
    assert (row.question, row.answer) == ("unobservable", "stayed")
    days.accept()
    assert get_states(days, faint_spine) == "PPPU"


def test_improbable_event_is_asked_with_no_change_suggested(days, stable_spines):
    segmentations = days.project.state.segmentations
    for spine, presence in zip(stable_spines, (0.85, 0.1), strict=False):
        diagnostics = replace(segmentations[spine, 3].diagnostics, presence_probability=presence)
        segmentations[spine, 3] = replace(segmentations[spine, 3].replace_state("absent"), diagnostics=diagnostics)
    table = advance_to(days, 3, stable_spines[0]).table().set_index("spine").loc[stable_spines[:2]]
    assert table[["question", "answer"]].values.tolist() == [["loss", "stayed"], ["loss", "lost"]]


def test_confirmed_spine_that_is_not_counted_is_reported(days, stable_spines):
    line = days.project.series_model.get_centre_lines(0, days.project.series.slice_count // 2)[0]
    days.confirm(stable_spines[0])
    days.stretch(1, 0, *line[20], *line[-20])
    days.project.configure(settings=replace(days.project.settings, min_protrusion=3))
    assert days.get_step().progress.uncounted_spines == (stable_spines[0],)


def test_one_key_joins_a_loss_with_the_gain_at_its_position(days, stable_spines):
    spine = stable_spines[0]
    new_spine = days.unlink(spine, 2)
    segmentations = days.project.state.segmentations
    segmentations |= {cell: replace(segmentation, source="tracked") for cell, segmentation in segmentations.items()}
    advance_to(days, 2, spine).reverse_answer(spine)
    days.accept()
    assert get_states(days, spine) == "PPPP"
    assert new_spine not in days.project.spines
    advance_to(days, 3, spine).toggle_split(spine)
    days.accept()
    assert (get_states(days, spine), get_states(days, max(days.project.spines))) == ("PPPA", "AAAP")


def test_correcting_the_earlier_day_makes_its_event_a_question(days, stable_spines):
    spine = stable_spines[0]
    head = get_head(days, spine, 1)
    set_tracked_states(days, spine, [0, 1], "absent")
    days.confirm(spine, 0)
    advance_to(days, 2, spine).place_spine(spine, head)
    days.accept()
    assert get_states(days, spine) == "APPP"
    assert days.get_step().table()[["spine", "frame", "question"]].values.tolist() == [[spine, 1, "gain"]]


def test_refused_answers_leave_the_project_unchanged(days, stable_spines):
    first_spine, second_spine = stable_spines[:2]
    step = advance_to(days, 1, first_spine)
    with pytest.raises(InputError, match="outside the image"):
        step.toggle_head(-5, 3)
    with pytest.raises(InputError, match="no spine 999"):
        step.reverse_answer(999)
    step.place_spine(first_spine, get_head(days, second_spine, 0))
    state = days.project.state.copy()
    with pytest.raises(InputError, match="on the head of spine"):
        days.accept()
    assert days.project.state == state


def test_first_day_marks_are_carried_forward(marked_project_path, day_marks, tmp_path):
    path = tmp_path / "first.spinetrace"
    lasting_marks = day_marks.groupby("spine").filter(lambda marks: len(marks) == 4)
    first_spine, second_spine = lasting_marks.spine.unique()[:2].tolist()
    marks = lasting_marks.query(f"frame == 0 and spine == {first_spine}")
    spinetrace.track(marked_project_path.with_suffix(".tif"), marks=marks, project=path)
    days = Days.open(path)
    days.accept()
    assert days.get_step().kind == "carry"
    days.accept()
    assert get_states(days, first_spine) == "PPPP"
    (head,) = lasting_marks.query(f"frame == 2 and spine == {second_spine}")[["y", "x", "z"]].values.tolist()
    added_spine = advance_to(days, 2, first_spine).toggle_head(*head)
    days.accept()
    assert get_states(days, added_spine) == "AAPP"
    assert days.result.tables()["turnover"].gained.isna().all()
    while days.get_step().kind != "done":
        days.accept()
    assert days.result.tables()["turnover"].gained_checked.sum() == 1


def test_days_command_accepts_and_prints_steps(unchecked_project_path, tmp_path):
    arguments = ["days", str(unchecked_project_path), "--do", "accept", "--next-step"]
    result = CliRunner().invoke(command_group, [*arguments, "--project", str(tmp_path / "next.spinetrace")])
    assert result.stdout.startswith("step,spine,question,answer,since,frame,y,x,z\nday,")
