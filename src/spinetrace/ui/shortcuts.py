"""The plugin's key bindings, and its handler for napari's `new` label button."""

from collections.abc import Callable
from typing import Any

from napari.utils.key_bindings import coerce_keybinding
from qtpy.QtCore import QObject
from qtpy.QtWidgets import QApplication, QPushButton

from spinetrace.ui.layers.base import ProjectLayer
from spinetrace.ui.workspace import Workspace

_HISTORY_KEYS = ("Control-Z", "Control-Shift-Z")
REVIEW_KEYS = (*_HISTORY_KEYS, "Escape", "N", "A", "R", "M")
"""They override napari's label history, which does not record the tracker's writes."""
POINT_KEYS = ("Escape",)


class Shortcuts(QObject):
    """Binds keys to actions. No key has an effect while the dock is closed.

    Parameters
    ----------
    workspace : Workspace
        Qt owner, which supplies the viewer and the undo history.
    is_project_layer : Callable[[Any], bool]
        Distinguishes the plugin's layers from the user's.

    Attributes
    ----------
    actions
        Callbacks by napari key name. Pages add their own.
    """

    def __init__(self, workspace: Workspace, is_project_layer: Callable[[Any], bool]) -> None:
        super().__init__(workspace)
        self._workspace = workspace
        self._is_project_layer = is_project_layer
        self.actions: dict[str, Callable[[], None]] = {
            "Control-Z": workspace.document.undo,
            "Control-Shift-Z": workspace.document.redo,
        }
        self._replaced_bindings: dict[Any, Any] = {}
        """By each key that is bound on the viewer: the viewer's earlier binding, or None."""
        workspace.dock_state.changed.connect(self._update_viewer_keys)
        workspace.viewer.layers.selection.events.active.connect(self._update_viewer_keys)
        workspace.document.opened.connect(self._update_viewer_keys)

    def bind_keys(self, project_layer: ProjectLayer, keys: tuple[str, ...]) -> None:
        """Bind keys to their `actions` on a layer, overriding napari's bindings.

        Parameters
        ----------
        project_layer : ProjectLayer
            Only its current napari layer is bound.
        keys : tuple[str, ...]
            napari key names, such as `REVIEW_KEYS`.
        """
        for key in keys:
            project_layer.layer.bind_key(key, self._make_handler(key), overwrite=True)

    def connect_new_label_button(self, layer: Any) -> None:
        """Make napari's `new` label button act as the key M.

        Parameters
        ----------
        layer : Any
            The plugin's labels layer. napari's handler would fail on it, because it needs a NumPy array.
        """
        for window in QApplication.topLevelWidgets():
            for button in window.findChildren(QPushButton, "newLabelButton"):
                controls = button.parentWidget()
                while controls is not None and not hasattr(controls, "layer"):
                    controls = controls.parentWidget()
                if getattr(controls, "layer", None) is layer:
                    button.clicked.disconnect()
                    button.clicked.connect(self._make_handler("M"))

    def _make_handler(self, key: str) -> Callable[..., None]:
        def run_action() -> None:
            if self._workspace.dock_state.is_open and key in self.actions:
                self.actions[key]()

        return self._workspace.notifier.make_slot(run_action)

    def _update_viewer_keys(self) -> None:
        """Bind undo and redo on the viewer, unless the dock is closed or a layer of the user's is active."""
        viewer = self._workspace.viewer
        active_layer = viewer.layers.selection.active
        is_bound = self._workspace.dock_state.is_open and (active_layer is None or self._is_project_layer(active_layer))
        if is_bound and not self._replaced_bindings:
            for key in _HISTORY_KEYS:
                self._replaced_bindings[key] = viewer.keymap.get(coerce_keybinding(key))
                viewer.bind_key(key, self._make_handler(key), overwrite=True)
        while self._replaced_bindings and not is_bound:
            key, handler = self._replaced_bindings.popitem()
            viewer.bind_key(key, handler, overwrite=True)
