"""Saves the open project automatically after each change."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from filelock import SoftFileLock
from qtpy.QtCore import QObject

from spinetrace.core.errors import InputError
from spinetrace.io.atomic import compute_file_digest, translate_write_errors
from spinetrace.io.images import ImageSource
from spinetrace.io.projects import ProjectSnapshot
from spinetrace.io.recovery import is_recovery_path, make_recovery_path
from spinetrace.project.change import Change
from spinetrace.project.project import Project
from spinetrace.ui.background import BackgroundExecutor, create_single_shot_timer

_SAVE_DELAY_MS = 1500  # batches a burst of changes into one save
_LOCK_TIMEOUT_SECONDS = 10.0  # another window may be saving the same file


class Autosave(QObject):
    """Writes a project to its file, or to a recovery file until the user has chosen one.

    If another writer changes the file, saving continues in a new recovery file, so that neither loses an edit.

    Parameters
    ----------
    project : Project
        The project whose changes to save.
    image_source : ImageSource | None
        The image file to reference. None if the pixels came from a layer.
    path : Path | None
        The project file. None creates a recovery path.
    file_digest : str | None
        Digest of `path` when the project was read from it.
    recovery_name : str
        Name from which recovery paths are derived.
    background : BackgroundExecutor
        Runs the writes.
    on_error : Callable[[BaseException], None]
        Called on the GUI thread when a write is redirected to a recovery file.
    """

    def __init__(
        self,
        project: Project,
        image_source: ImageSource | None,
        path: Path | None,
        file_digest: str | None,
        recovery_name: str,
        background: BackgroundExecutor,
        on_error: Callable[[BaseException], None],
    ) -> None:
        super().__init__()
        self._project = project
        self._image_source = image_source
        self._recovery_name = recovery_name
        self._background = background
        self._on_error = on_error
        self.path = path or make_recovery_path(recovery_name)
        self._file_digest = file_digest
        self._revision = 0
        self._saved_revision = 0
        self._lock = threading.Lock()
        self._timer = create_single_shot_timer(self, self._save_in_background)
        project.listeners.append(self._on_change)

    @property
    def has_named_file(self) -> bool:
        """Whether `path` was chosen by the user, as opposed to a recovery path."""
        return not is_recovery_path(self.path)

    def save_as(self, path: Path) -> None:
        """Save now, and direct later saves to `path`. The previous recovery file is deleted.

        Parameters
        ----------
        path : Path
            The new project file. An existing file is overwritten.
        """
        with self._lock:
            with _lock_file(path):
                ProjectSnapshot.from_project(self._project, self._image_source).write_file(path)
                file_digest = read_digest(path)
            if not self.has_named_file and path.resolve() != self.path.resolve():
                with _lock_file(self.path):
                    if read_digest(self.path) == self._file_digest:  # otherwise another window has written to it
                        self.path.unlink(missing_ok=True)
            self.path = path
            self._file_digest = file_digest
            self._saved_revision = self._revision

    def flush(self) -> None:
        """Write unsaved changes now, on the calling thread."""
        self._write_snapshot(ProjectSnapshot.from_project(self._project, self._image_source), self._revision)

    def schedule_save(self) -> None:
        """Mark the project as changed, and save it in the background after a short delay."""
        self._revision += 1
        if not self._timer.isActive():
            self._timer.start(_SAVE_DELAY_MS)

    def _on_change(self, _: Change) -> None:
        """Schedule a save, unless the project is still empty and has no file."""
        project = self._project
        if (
            project.state.seeds
            or project.state.drawn_shafts
            or project.state.trees
            or project.training_masks
            or self._file_digest
        ):
            self.schedule_save()

    def _save_in_background(self) -> None:
        if self._lock.locked():
            self._timer.start(_SAVE_DELAY_MS)
        else:
            self._background.submit(
                partial(
                    self._write_snapshot,
                    ProjectSnapshot.from_project(self._project, self._image_source),
                    self._revision,
                )
            )

    def _write_snapshot(self, snapshot: ProjectSnapshot, revision: int) -> None:
        """Write `snapshot` unless `revision` is saved already. On failure, fall back to a new recovery file."""
        with self._lock:
            if revision <= self._saved_revision:
                return
            try:
                self._write_if_unchanged(snapshot)
            except InputError as error:
                self.path = make_recovery_path(self._recovery_name)
                self._write_if_unchanged(snapshot)
                conflict_error = InputError(
                    f"{error} This work is now kept in the recovery folder; save it under a new name."
                )
                self._background.post_to_gui_thread(partial(self._on_error, conflict_error))
            self._saved_revision = revision

    def _write_if_unchanged(self, snapshot: ProjectSnapshot) -> None:
        """Write `snapshot`, or raise an `InputError` if the file differs from the one last read or written."""
        with _lock_file(self.path):
            if read_digest(self.path) not in (self._file_digest, None):
                raise InputError(f"{self.path.name} was changed from another window.")
            snapshot.write_file(self.path)
            self._file_digest = read_digest(self.path)


def read_digest(path: Path) -> str | None:
    """Return the SHA-256 digest of `path`, or None if it cannot be read. Two saves can have equal timestamps."""
    with suppress(OSError):
        return compute_file_digest(path)
    return None


@contextmanager
def _lock_file(path: Path) -> Iterator[None]:
    """Exclude other threads and processes from `path`. The lock is a file beside it, deleted on release."""
    target = path.resolve()
    with (
        translate_write_errors(path),
        SoftFileLock(target.with_name(f".{target.name}.lock"), timeout=_LOCK_TIMEOUT_SECONDS),
    ):
        yield
