"""The Spines layer: the outlines, which the user clicks to select and paints to correct."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from qtpy.QtCore import QTimer, Signal

from spinetrace.core.errors import InputError
from spinetrace.plotting.spine_colours import Colour
from spinetrace.project import edits
from spinetrace.project.project import Project
from spinetrace.ui.layer_transforms import is_yx_displayed
from spinetrace.ui.layers.base import ProjectLayer, wait_for_click
from spinetrace.ui.layers.factories import create_labels_colormap, create_labels_layer
from spinetrace.ui.workspace import Workspace


class LabelsLayer(ProjectLayer):
    """Turns brush strokes into edits, and clicks into selections.

    Attributes
    ----------
    click_handler : callable or None
        Receives the next click instead of the selection. See `capture_click`.
    covered_click_handler : callable or None
        Receives y and x of all other clicks in 2D, while another layer covers the outlines.
    """

    spine_clicked = Signal(int)
    is_editable = True

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.click_handler: Callable[[float, float], None] | None = None
        self.covered_click_handler: Callable[[float, float], None] | None = None
        self._colours: Mapping[int, Colour] | None = None

    def paint_new_spine(self) -> None:
        """Activate the brush with an unused spine number. napari's own command needs an array in memory."""
        spine = self._document.require_project().get_next_spine_number()
        self.activate_tool("paint")
        self._navigation.select_spine(spine)
        self._notifier.show_status(f"The brush now paints spine {spine}.")

    def capture_click(self, on_click: Callable[[float, float], None]) -> None:
        """Redirect the next click, which then selects nothing.

        Parameters
        ----------
        on_click : callable
            Receives y and x, in the image's pixels.
        """
        self._viewer.dims.ndisplay = 2
        self.activate_tool("pan_zoom")
        self.click_handler = on_click

    def cancel_click_capture(self) -> None:
        """Let clicks select spines again."""
        self.click_handler = None

    def update_selected_label(self) -> None:
        """Make the selected spine the label that the brush paints."""
        spine = self._navigation.selected_spine
        if self.layer is not None and spine and self._layer.selected_label != spine:
            self._layer.selected_label = spine

    def set_colours(self, colours: Mapping[int, Colour] | None) -> None:
        """Colour the outlines by `colours`, which are by spine, or by their numbers if it is None."""
        if self.layer is not None and colours != self._colours:
            self._colours = colours
            with self._layer.events.selected_label.blocker():  # napari emits it, which would select a spine
                self._layer.colormap = create_labels_colormap(colours)

    def _create_layer(self, project: Project, image: Any) -> Any:
        self._colours = None
        layer = create_labels_layer(project, image)
        layer.selected_label = self._navigation.selected_spine or 1
        # The event can precede the write to the pixels.
        layer.events.paint.connect(lambda: QTimer.singleShot(0, self._apply_strokes))
        layer.events.selected_label.connect(lambda: self._navigation.select_spine(layer.selected_label or None))
        layer.mouse_drag_callbacks.append(self._on_mouse_drag)
        return layer

    def _apply_strokes(self) -> None:
        if self._layer is None:
            return
        for z, masks in self._layer.data.pop_strokes().items():
            try:
                self._document.apply_edit(edits.redraw_masks, masks, z)
            except InputError as error:
                self._notifier.report_error(error)
                self.redraw()

    def _on_mouse_drag(self, layer: Any, event: Any) -> Iterator[None]:
        """Pass a click to the handler that captured it, or else select the spine under it."""
        if not (yield from wait_for_click(layer, event)):
            return
        on_click = self.click_handler or self.covered_click_handler
        if on_click and self._viewer.dims.ndisplay == 2 and is_yx_displayed(self._viewer):
            self.click_handler = None
            with self._notifier.catch_input_errors():
                on_click(*map(float, layer.world_to_data(event.position)[-2:]))
            return
        ray = {"view_direction": event.view_direction, "dims_displayed": event.dims_displayed}  # used in 3D
        if spine := int(layer.get_value(event.position, world=True, **ray) or 0):
            self._navigation.select_spine(spine)
            self.spine_clicked.emit(spine)
