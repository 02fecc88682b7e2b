"""The Sketch layer, on which the user draws outlines and paths. It keeps no shape."""

from collections.abc import Callable
from typing import Any

import numpy as np
from napari.layers import Shapes
from qtpy.QtCore import QTimer

from spinetrace.core.errors import InputError
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.project.project import Project
from spinetrace.ui.layer_transforms import is_yx_displayed
from spinetrace.ui.layers.base import ProjectLayer
from spinetrace.ui.layers.factories import convert_to_pixels, get_alignment_options
from spinetrace.ui.workspace import Workspace

type ShapeHandler = Callable[[Array, Patch | None], None]


class SketchLayer(ProjectLayer):
    """Passes each finished shape to a handler, and deletes it."""

    is_editable = True

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._shape_handler: ShapeHandler | None = None

    def start_drawing(self, mode: str, on_shape: ShapeHandler) -> None:
        """Activate a drawing tool.

        Parameters
        ----------
        mode : str
            A mode of napari's shapes layer, such as "add_path" or "add_polygon_lasso".
        on_shape : callable
            Receives each shape's vertices (n, 2) and its mask, in the image's pixels. An empty mask is None.
        """
        self._shape_handler = on_shape
        self.activate_tool(mode)

    def cancel_drawing(self) -> None:
        """Discard all shapes until the next `start_drawing`."""
        self._shape_handler = None

    def _create_layer(self, project: Project, image: Any) -> Any:
        alignment = get_alignment_options(image, 2)
        layer = Shapes(ndim=2, name="Sketch", edge_color="yellow", face_color="transparent", **alignment)
        layer.current_edge_width = convert_to_pixels(0.04, project)
        layer.events.data.connect(self._on_data_changed)
        return layer

    def _on_data_changed(self, event: Any) -> None:
        if event.action == "added":
            QTimer.singleShot(0, self._dispatch_shapes)

    def _dispatch_shapes(self) -> None:
        layer = self.layer
        project = self._document.project
        if layer is None or project is None or not layer.nshapes:
            return
        # A copy, since a layer in the viewer returns its masks in the displayed order of axes.
        shapes = Shapes(layer.data, shape_type=layer.shape_type)
        layer.selected_data = set(range(layer.nshapes))
        layer.remove_selected()
        if self._shape_handler is None:
            return
        for points, mask in zip(shapes.data, shapes.to_masks(project.series.plane_shape), strict=True):
            with self._notifier.catch_input_errors():
                if not is_yx_displayed(self._viewer):
                    raise InputError("Lines are drawn on rows and columns. Roll the view back to those first.")
                self._shape_handler(np.asarray(points), Patch.from_mask(mask))
