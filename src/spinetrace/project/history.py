"""The undo and redo stacks of a project, and the log of its edits."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from spinetrace.project.change import Change
from spinetrace.project.state import ProjectState


class Edit(NamedTuple):
    """One undo step.

    Attributes
    ----------
    description : str
        What the user did, as the log and the status line show it.
    change : Change
        The entries that the step writes.
    """

    description: str
    change: Change


class History:
    """Applies edits to a state, and keeps their inverses for undo and redo.

    Parameters
    ----------
    log : iterable of (str, str)
        The log of a project that is reopened. Its edits cannot be undone.

    Attributes
    ----------
    log : list of (str, str)
        The UTC time in ISO 8601 and the description of each edit, undo and redo.
    """

    def __init__(self, log: Iterable[tuple[str, str]] = ()) -> None:
        self.log = list(log)
        self._undo_stack: list[Edit] = []
        self._redo_stack: list[Edit] = []

    @property
    def can_undo(self) -> bool:
        """Whether there is an edit to undo."""
        return bool(self._undo_stack)

    @property
    def can_redo(self) -> bool:
        """Whether there is an undone edit to redo."""
        return bool(self._redo_stack)

    def apply_edit(self, state: ProjectState, edit: Edit) -> None:
        """Apply a new undo step, and clear the redo stack.

        Parameters
        ----------
        state : ProjectState
            Modified in place.
        edit : Edit
            The step to apply.
        """
        self._undo_stack.append(Edit(edit.description, edit.change.apply_to(state)))
        self._redo_stack.clear()
        self._append_to_log(edit.description)

    def amend_last_edit(self, state: ProjectState, change: Change) -> None:
        """Apply a change that is not a separate undo step, such as the tracking that follows an edit.

        Parameters
        ----------
        state : ProjectState
            Modified in place.
        change : Change
            The entries to write. Both the next undo and the next redo revert them.
        """
        inverse = change.apply_to(state)
        for stack in (self._undo_stack, self._redo_stack):
            if stack:
                stack[-1].change.add_missing_entries(inverse)

    def undo(self, state: ProjectState) -> Edit | None:
        """Revert the last edit.

        Parameters
        ----------
        state : ProjectState
            Modified in place.

        Returns
        -------
        Edit or None
            The edit's description with the entries that were written, or None if there is nothing to undo.
        """
        return self._move_edit(state, self._undo_stack, self._redo_stack, "Undone")

    def redo(self, state: ProjectState) -> Edit | None:
        """Apply the last undone edit again.

        Parameters
        ----------
        state : ProjectState
            Modified in place.

        Returns
        -------
        Edit or None
            The edit's description with the entries that were written, or None if there is nothing to redo.
        """
        return self._move_edit(state, self._redo_stack, self._undo_stack, "Redone")

    def iterate_changes(self) -> Iterator[Change]:
        """Yield every change that a later undo or redo may apply."""
        for edit in (*self._undo_stack, *self._redo_stack):
            yield edit.change

    def _move_edit(self, state: ProjectState, source: list[Edit], target: list[Edit], log_prefix: str) -> Edit | None:
        """Pop an edit from the stack `source`, apply it, and push its inverse on `target`."""
        if not source:
            return None
        edit = source.pop()
        target.append(Edit(edit.description, edit.change.apply_to(state)))
        self._append_to_log(f"{log_prefix}: {edit.description}")
        return edit

    def _append_to_log(self, description: str) -> None:
        self.log.append((datetime.now(UTC).isoformat(timespec="seconds"), description))
