"""The components that serve one viewer. They outlive the dock, so closing the dock loses no work."""

from typing import Any, ClassVar

from qtpy.QtCore import QObject
from qtpy.QtOpenGLWidgets import QOpenGLWidget
from qtpy.QtWidgets import QApplication

from spinetrace.io.kernels import start_background_compilation
from spinetrace.ui.background import BackgroundExecutor
from spinetrace.ui.blinding import Blinding
from spinetrace.ui.dock_state import DockState
from spinetrace.ui.document import Document
from spinetrace.ui.image_display import ImageDisplay
from spinetrace.ui.loader import DocumentLoader
from spinetrace.ui.navigation import Navigation
from spinetrace.ui.notifications import LogForwarder, Notifier
from spinetrace.ui.runner import JobRunner


class Workspace(QObject):
    """Creates the components of one viewer, and closes them with its window.

    Parameters
    ----------
    viewer : napari.Viewer
        The viewer itself, not a proxy. Use `for_viewer` to share one workspace.

    Attributes
    ----------
    document : Document
        The open project, and the edits to it.
    loader : DocumentLoader
        Opens images and project files.
    display : ImageDisplay
        The layer that shows the series.
    navigation : Navigation
        The displayed frame and slice, and the selected spine.
    notifier : Notifier
        Status messages and errors.
    is_closed : bool
        Whether `close` has been called.
    """

    _by_viewer: ClassVar[dict[int, Workspace]] = {}

    def __init__(self, viewer: Any) -> None:
        super().__init__()
        self.viewer = viewer
        self.is_closed = False
        self.dock_state = DockState()
        self.blinding = Blinding(viewer.layers)
        self.notifier = Notifier(self.blinding)
        self.background = BackgroundExecutor(self.notifier.report_error)
        self.runner = JobRunner(self.background)
        self.display = ImageDisplay(viewer)
        self.navigation = Navigation(viewer, self.display, self.dock_state)
        self.document = Document(self.display, self.navigation, self.notifier, self.runner, self.background)
        self.loader = DocumentLoader(self.document, self.display, self.navigation, self.blinding)
        self._window: QObject | None = None
        self._log_forwarder = LogForwarder(self._is_any_viewer_blind)
        self.dock_state.changed.connect(self._log_forwarder.set_enabled)
        self.runner.frame_tracked.connect(self.navigation.request_frame)
        # The first event covers the removal of one layer, and the second a batched removal.
        for event in (viewer.layers.events.removing, viewer.layers.events.removed):
            event.connect(self._activate_canvas_context)
        if application := QApplication.instance():
            application.aboutToQuit.connect(self.close)
        start_background_compilation()

    @classmethod
    def for_viewer(cls, viewer: Any) -> Workspace:
        """Return the workspace of `viewer`, creating it on the first call.

        Parameters
        ----------
        viewer : napari.Viewer
            A viewer, or the proxy that napari passes to plugins.
        """
        viewer = getattr(viewer, "__wrapped__", viewer)
        if id(viewer) not in cls._by_viewer:
            cls._by_viewer[id(viewer)] = cls(viewer)
        return cls._by_viewer[id(viewer)]

    def attach_window(self, window: QObject) -> None:
        """Close the workspace when `window` is destroyed.

        Parameters
        ----------
        window : QObject
            The viewer's main window.
        """
        if window is not self._window:
            self._window = window
            window.destroyed.connect(self.close)

    def close(self) -> None:
        """Save the project, wait for the background threads, and stop responding to events."""
        if self._by_viewer.pop(id(self.viewer), None) is None:
            return
        self.is_closed = True
        for component in (self.dock_state, self.notifier, self.navigation, self.document):
            component.blockSignals(True)
        self.document.close_project()
        self.background.close()
        self.dock_state.set_open(False)
        self._log_forwarder.set_enabled(False)
        self.navigation.disconnect_viewer()
        self._window = None

    @classmethod
    def _is_any_viewer_blind(cls) -> bool:
        """Check all viewers, since they share the logger and napari's notifications."""
        return any(workspace.blinding.is_active for workspace in cls._by_viewer.values())

    def _activate_canvas_context(self) -> None:
        """Make the canvas's OpenGL context current: napari crashes if it frees a layer's buffers in another."""
        if self._window and (canvas := self._window.findChild(QOpenGLWidget)):
            canvas.makeCurrent()
