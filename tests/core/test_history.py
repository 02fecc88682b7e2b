"""Typed changes, and their undo and redo."""

from dataclasses import fields

from spinetrace.project.change import Change
from spinetrace.project.history import Edit, History
from spinetrace.project.state import ProjectState


def test_change_writes_and_reverts_every_table():
    table_names = [table.name for table in fields(ProjectState)]
    state = ProjectState(**{name: {"replaced": name, "deleted": name} for name in table_names})
    original_state = state.copy()
    change = Change(**{name: {"replaced": 1, "deleted": None, "added": False} for name in table_names})
    inverse = change.apply_to(state)
    assert vars(state) == {name: {"replaced": 1, "added": False} for name in table_names}
    inverse.apply_to(state)
    assert state == original_state


def test_later_change_takes_precedence_and_operands_are_unchanged():
    first = Change(exclusions={1: "axon", 2: "axon"})
    assert (first | Change(exclusions={2: None})).exclusions == {1: "axon", 2: None}
    assert first.exclusions == {1: "axon", 2: "axon"}
    assert not Change()


def test_amendment_is_undone_and_redone_with_its_edit():
    state = ProjectState()
    history = History()
    history.apply_edit(state, Edit("Track", Change(pending={(1, 0): True})))
    history.amend_last_edit(state, Change(pending={(1, 0): None}, classes={(1, 0): "thin"}))
    amended_state = state.copy()
    assert history.undo(state).description == "Track"
    assert state == ProjectState()
    history.redo(state)
    assert state == amended_state
    assert [description for _, description in history.log] == ["Track", "Undone: Track", "Redone: Track"]
