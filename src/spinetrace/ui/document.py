"""The project that a viewer has open, and the edits to it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from napari.utils.notifications import show_info
from qtpy.QtCore import QObject, Signal

from spinetrace.core.errors import InputError
from spinetrace.core.priors.shapes import ShapePrior
from spinetrace.core.settings import Settings
from spinetrace.core.training.spines import TrainingSet
from spinetrace.io.priors import load_builtin_prior
from spinetrace.project.change import Change
from spinetrace.project.object_kinds import get_object_kind
from spinetrace.project.project import Project
from spinetrace.ui.autosave import Autosave
from spinetrace.ui.background import BackgroundExecutor, create_single_shot_timer
from spinetrace.ui.image_display import ImageDisplay
from spinetrace.ui.navigation import Navigation
from spinetrace.ui.notifications import Notifier
from spinetrace.ui.runner import JobRunner

# Drawing holds the GIL, and so slows tracking. These are the longest delays before a change is drawn.
_STROKE_DELAY_MS = 300  # of a drawn outline, which napari shows already: time to track the adjacent frames
_DISPLAYED_RESULT_DELAY_MS = 80  # of tracking results in the displayed frame
_RESULT_DELAY_MS = 700  # of other results
_FRAME_CACHE_BYTES = 400_000_000


class Document(QObject):
    """Holds the open project, applies edits to it, and signals its changes to the widgets.

    Attributes
    ----------
    project : Project or None
        None until an image is open and calibrated.
    settings, prior, training_masks
        Those of the project. They can be set before it exists, and they carry over to the next image.
    """

    opened = Signal()
    """The image, its calibration or the project's file has changed."""
    changed = Signal(object)
    """A `Change` that combines all changes to the project since the last emission."""

    def __init__(
        self,
        display: ImageDisplay,
        navigation: Navigation,
        notifier: Notifier,
        runner: JobRunner,
        background: BackgroundExecutor,
    ) -> None:
        super().__init__()
        self._display = display
        self._navigation = navigation
        self._notifier = notifier
        self._runner = runner
        self._background = background
        self.project: Project | None = None
        self.autosave: Autosave | None = None
        self.settings = Settings()
        self.prior = load_builtin_prior()
        self.training_masks: TrainingSet = ()
        self._user_prior: ShapePrior | None = None
        """The prior to restore, while that of an example is in use."""
        self._combined_change = Change()
        self._change_timer = create_single_shot_timer(self, self._emit_changes)

    @property
    def missing_calibration(self) -> str:
        """The names of the sizes that the user must enter before a project can start, as a phrase."""
        assert self._display.layer_source
        image = self._display.layer_source.image
        is_missing_by_name = {
            "pixel size": not image.pixel_size and get_object_kind(self.prior).is_spine,
            "z step": image.frames.ndim == 4 and not image.z_step,
        }
        return " and the ".join(name for name, is_missing in is_missing_by_name.items() if is_missing)

    def require_project(self) -> Project:
        """Return the project, or raise an `InputError` that says what is needed to start one."""
        if self.project is not None:
            return self.project
        if self._display.layer_source is None:
            raise InputError("Open an image first.")
        raise InputError(f"Type the {self.missing_calibration} on the Open tab.")

    def require_selected_spine(self) -> int:
        """Return the selected spine's number, or raise an `InputError` if the project has no such spine."""
        spine = self._navigation.selected_spine
        if spine is None or spine not in self.require_project().state.seeds:
            raise InputError("Choose a spine first: click its filmstrip, or its outline in the image.")
        return spine

    def set_project(self, project: Project, path: Path | None = None, file_digest: str | None = None) -> None:
        """Open `project` on the displayed image, and start its autosave and its pending jobs.

        Parameters
        ----------
        project : Project
            Its series must be the displayed image.
        path : Path, optional
            The file that it was read from. By default it is saved to a recovery file.
        file_digest : str, optional
            The digest of `path` before it was read.
        """
        image = self._display.layer
        self.project = project
        self._navigation.reset(project.series.source_shape, min(project.state.seeds, default=None))
        project.training_masks = self.training_masks
        project.frame_cache_bytes = _FRAME_CACHE_BYTES
        project.listeners.append(self._on_project_changed)
        self.autosave = Autosave(
            project,
            self._display.image_source,
            path,
            file_digest,
            image.name,
            self._background,
            self._notifier.report_error,
        )
        image.visible = True
        self._display.apply_calibration(project.series)
        self.opened.emit()
        self._navigation.show_frame(0, project.series.slice_count // 2)
        self._navigation.fit_camera()
        is_file_name_shown = self.autosave.has_named_file and not self._notifier.blinding.alias
        self._notifier.show_status(f"Opened {path.name if path and is_file_name_shown else image.name}.")
        self._runner.start_pending_jobs(project)

    def close_project(self) -> None:
        """Stop the project's jobs, save it, and release it."""
        self._runner.suspend_jobs()
        if self.project and self.autosave:
            self.autosave.flush()
            self.project.listeners.clear()
            if self.autosave.path.exists() and not self.autosave.has_named_file and not self.signalsBlocked():
                show_info("The last piece of work is kept under Unsaved work, on the Open tab.")
        self.project = None
        self.autosave = None
        self._navigation.reset()

    def calibrate(self, **changes: Any) -> None:
        """Change the calibration, and start the project if that completes it.

        Parameters
        ----------
        **changes
            Any of `pixel_size` (µm), `z_step` (µm), `times` (s), `metadata` and, in a project, `corrections`.
        """
        display = self._display
        if display.layer_source is None:
            raise InputError("Open an image first.")
        if self.project is None:
            display.layer_source = display.layer_source.with_calibration(**changes)
            if not self.missing_calibration:
                series = display.layer_source.create_series(self.prior.zoom)
                self.set_project(Project(series, self.settings, self.prior))
            return
        self.project.configure(series=self.project.series.recalibrate(**changes))
        display.apply_calibration(self.project.series)
        self.opened.emit()
        if self.project.state.segmentations:
            self._notifier.show_status("Changed the calibration. The outlines follow it at the next Track.")

    def configure(
        self, *, settings: Settings | None = None, prior: ShapePrior | None = None, masks: TrainingSet | None = None
    ) -> None:
        """Replace the given parts of the configuration, in the open project too. None keeps a part.

        Parameters
        ----------
        settings : Settings | None
            Settings for detection, tracking and measurement.
        prior : ShapePrior | None
            The shape prior. It also replaces an example's prior.
        masks : TrainingSet | None
            The training masks.
        """
        if masks is not None:
            self.training_masks = masks
        if self.project:
            self.project.training_masks = self.training_masks
            self.project.configure(settings=settings, prior=prior)
        self.settings = settings or self.settings
        if prior:
            self.prior = prior
            self._user_prior = None
            if not get_object_kind(prior).is_spine and self.project is None and self._display.layer is not None:
                self.calibrate()  # other objects need no pixel size

    def adopt_configuration(self, project: Project) -> None:
        """Copy the settings, the prior and the training masks from a project.

        Parameters
        ----------
        project : Project
            A project that was read from a file, before `set_project` is called with it.
        """
        self.settings = project.settings
        self.prior = project.prior
        self.training_masks = project.training_masks
        self._user_prior = None

    def set_example_prior(self, prior: ShapePrior | None) -> None:
        """Use an example's prior until the next image is opened.

        Parameters
        ----------
        prior : ShapePrior or None
            None restores the user's prior.
        """
        user_prior = self._user_prior or self.prior
        self.prior = prior or user_prior
        self._user_prior = user_prior if prior else None

    def apply_edit(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Apply an edit, start the jobs that it requests, and report it in the status line.

        Parameters
        ----------
        action : callable
            Called as ``action(project, *arguments)``. Its result is returned.
        *arguments
            The edit's other arguments.
        """
        project = self.require_project()
        entry_count = len(project.log)
        result = action(project, *arguments)
        self._runner.start_pending_jobs(project)
        if len(project.log) > entry_count:
            self._notifier.show_status(project.log[-1][1])
        return result

    def undo(self) -> None:
        """Undo the last edit, if there is one."""
        if self.project:
            self.apply_edit(Project.undo)

    def redo(self) -> None:
        """Redo the last undone edit, if there is one."""
        if self.project:
            self.apply_edit(Project.redo)

    def _on_project_changed(self, change: Change) -> None:
        """Combine the changes, and emit `changed` at the earliest of their deadlines."""
        self._combined_change |= change
        delay_ms = self._get_redraw_delay_ms(change)
        if not self._change_timer.isActive() or delay_ms < self._change_timer.remainingTime():
            self._change_timer.start(delay_ms)

    def _get_redraw_delay_ms(self, change: Change) -> int:
        if self._runner.is_running and change.has_only_segmentations:
            displayed_frame = self._navigation.frame
            is_displayed = any(frame == displayed_frame for _, frame in change.segmentations)
            return _DISPLAYED_RESULT_DELAY_MS if is_displayed and not self._runner.is_tracking_all else _RESULT_DELAY_MS
        is_stroke = any(
            segmentation and segmentation.source == "drawn" and change.pending.get(cell)
            for cell, segmentation in change.segmentations.items()
        )
        return _STROKE_DELAY_MS if is_stroke and not change.seeds else 0

    def _emit_changes(self) -> None:
        change = self._combined_change
        self._combined_change = Change()
        if self.project:
            self._runner.start_pending_jobs(self.project)
            if self._navigation.show_requested_frame():
                change.segmentations.clear()  # moving the slider has redrawn them
            self.changed.emit(change)
