"""A simulated user of the dock, and fixtures that open it at each stage of the workflow."""

import numpy as np
import pytest
from qtpy.QtCore import QEvent, QPoint, QPointF, Qt, QTimer
from qtpy.QtGui import QMouseEvent
from qtpy.QtOpenGLWidgets import QOpenGLWidget
from qtpy.QtWidgets import QApplication, QLabel

from spinetrace.io.images import ImageSource
from spinetrace.io.projects import ProjectSnapshot
from spinetrace.ui.dock import SpinetraceDock

LEFT_BUTTON = Qt.MouseButton.LeftButton
NO_BUTTON = Qt.MouseButton.NoButton
NO_MODIFIER = Qt.KeyboardModifier.NoModifier
TIMEOUT_MS = 240_000
MAX_DEBOUNCE_MS = 200
"""The longest delay before a widget updates. Slower timers, such as the autosave, are not waited for."""
IDLE_PASS_COUNT = 6
"""Consecutive idle passes of the event loop that end a wait. It exceeds the longest chain of zero-delay timers."""


class User:
    """Drives the real window with mouse and key events."""

    def __init__(self, viewer, qtbot):
        self.viewer = viewer
        self.qtbot = qtbot
        self.open_dock()
        self.workspace = self.dock.workspace
        self.navigation = self.workspace.navigation
        self.layers = self.dock.layers
        viewer.window.resize(1366, 730)
        self.canvas = self.dock.window().findChild(QOpenGLWidget)

    @property
    def visible_text(self):
        """The text of all visible labels in the dock."""
        return " ".join(label.text() for label in self.dock.findChildren(QLabel) if label.isVisible())

    @property
    def project(self):
        return self.workspace.document.project

    @property
    def state(self):
        return self.project.state

    @property
    def labels(self):
        return np.asarray(self.layers.labels.layer.data)

    def open_dock(self):
        self.dock = SpinetraceDock(self.viewer)
        self.dock_widget = self.viewer.window.add_dock_widget(self.dock)

    def wait_until_idle(self):
        """Run the event loop until background tasks, and the updates that they schedule, have finished."""
        for _ in range(IDLE_PASS_COUNT):
            self.qtbot.wait(1 + self.get_remaining_debounce_ms())
            if self.workspace.background.is_busy:
                self.wait_until(lambda: not self.workspace.background.is_busy)
                self.wait_until_idle()
                return

    def get_remaining_debounce_ms(self):
        remaining_times = [
            timer.remainingTime()
            for timer in self.canvas.window().findChildren(QTimer)
            if timer.isSingleShot() and timer.isActive() and timer.interval() <= MAX_DEBOUNCE_MS
        ]
        return max([0, *remaining_times])

    def wait_until(self, condition):
        self.qtbot.waitUntil(lambda: bool(condition()), timeout=TIMEOUT_MS)

    def click_button(self, button):
        self.qtbot.mouseClick(button, LEFT_BUTTON)

    def trigger_menu_action(self, button, text):
        """Trigger the first action in the menu of `button` that contains `text`."""
        button.menu().aboutToShow.emit()
        next(action for action in button.menu().actions() if text in action.text()).trigger()
        self.wait_until_idle()

    def press_key(self, key, modifier=NO_MODIFIER):
        self.qtbot.keyClick(self.canvas, key, modifier)
        self.wait_until_idle()

    def drag_mouse(self, *positions_px):
        """Drag through (y, x) positions in image pixels. A single position is a click."""
        self.qtbot.wait(30)
        points = [self.map_to_canvas(*position) for position in positions_px]
        self.send_mouse_event(QEvent.Type.MouseMove, points[0], NO_BUTTON, NO_BUTTON)
        self.send_mouse_event(QEvent.Type.MouseButtonPress, points[0], LEFT_BUTTON, LEFT_BUTTON)
        for point in points[1:]:
            self.send_mouse_event(QEvent.Type.MouseMove, point, NO_BUTTON, LEFT_BUTTON)
        self.send_mouse_event(QEvent.Type.MouseButtonRelease, points[-1], LEFT_BUTTON, NO_BUTTON)

    def draw_circle(self, y, x, radius):
        angles = np.linspace(0, 6.1, 24)
        self.drag_mouse(*[(y + radius * np.sin(angle), x + radius * np.cos(angle)) for angle in angles])
        self.wait_until_idle()

    def map_to_canvas(self, y, x):
        camera = self.viewer.scene.camera
        dims = self.viewer.dims
        image_layer = self.workspace.display.layer
        world_position = np.take(image_layer.data_to_world((y, x)), np.subtract(dims.displayed, dims.ndim))
        offset_y, offset_x = (world_position - camera.center[-2:]) * camera.zoom
        return QPoint(round(self.canvas.width() / 2 + offset_x), round(self.canvas.height() / 2 + offset_y))

    def send_mouse_event(self, event_type, point, button, held_buttons):
        global_point = QPointF(self.canvas.mapToGlobal(point))
        event = QMouseEvent(event_type, QPointF(point), global_point, button, held_buttons, NO_MODIFIER)
        QApplication.sendEvent(self.canvas, event)
        self.qtbot.wait(20)  # napari throttles mouse moves


@pytest.fixture
def user(make_napari_viewer, qtbot, recovery_directory):
    """A user of an empty dock."""
    user = User(make_napari_viewer(show=True), qtbot)
    yield user
    user.workspace.close()


@pytest.fixture
def seeded_user(user, input_files):
    """A user who has opened the image and the seeds of `small_series`, on the Track page."""
    image_path, seeds_path = input_files
    user.dock.open_file(image_path)
    user.dock.show_page(user.dock.track_page)
    user.dock.find_page.load_seeds(seeds_path)
    user.wait_until_idle()
    return user


@pytest.fixture
def project_path(input_files, make_project, tmp_path):
    """A project file with the results for `small_series`, written without tracking again."""
    path = tmp_path / "cell.spinetrace"
    ProjectSnapshot.from_project(make_project(), ImageSource(input_files[0])).write_file(path)
    return path


@pytest.fixture
def project_user(user, project_path):
    """A user who has opened `project_path`."""
    user.dock.open_file(project_path)
    user.wait_until_idle()
    return user


@pytest.fixture
def review_user(project_user):
    """A `project_user` on the Review page, in the last frame, as after tracking."""
    project_user.navigation.show_frame(7)
    project_user.dock.show_page(project_user.dock.review_page)
    project_user.wait_until_idle()
    return project_user
