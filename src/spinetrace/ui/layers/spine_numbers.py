"""The layer that writes each spine's number beside it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from qtpy.QtCore import Signal

from spinetrace.core.image.segmentation import Seed, Segmentation
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.plotting.label_placement import HEAD_RADIUS_UM
from spinetrace.plotting.overlays import get_spine_colour, place_spine_numbers
from spinetrace.project.project import Project
from spinetrace.ui.layer_transforms import compute_visible_region
from spinetrace.ui.layers.base import OverlayLayer
from spinetrace.ui.layers.captions import list_captions
from spinetrace.ui.layers.factories import create_points_layer
from spinetrace.ui.workspace import Workspace

type Captions = Mapping[int, tuple[Seed | Segmentation, str]]

_FONT_SIZE_POINTS = 9
_CHARACTER_SIZE_PX = 14, 8  # height and width on the screen
_SPACING_PX = 0, 6  # so that adjacent numbers do not read as one
_MAX_GAP_PX = 16  # on the screen. The layer has no leader lines, so a number stays near its spine
_MIN_MAX_GAP_UM = 2.0  # a number can clear a thick shaft at any zoom
_MAX_NUMBER_COUNT = 300  # more in one view could not be read
_MAX_3D_NUMBER_COUNT = 12  # more would hide the surfaces, and overlap when the camera turns


class SpineNumbersLayer(OverlayLayer):
    """Draws each number as the text of a transparent point, clear of the spines, dendrites and other numbers."""

    outdated = Signal()
    """The view changed while a layout was computed, so `update_points` must be called again."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._is_placing = False
        self._is_outdated = False
        self._layout_plane: tuple[int, int] | None = None
        """The frame and the slice of the latest layout."""

    @property
    def is_for_displayed_plane(self) -> bool:
        """Whether the latest layout, finished or not, is that of the displayed frame and slice."""
        return self._layout_plane == (self._navigation.frame, self._navigation.z)

    def update_points(self, project: Project, out_of_view_seeds: Mapping[int, Seed]) -> None:
        """Place the numbers of the spines in the displayed plane in the background, and then draw them.

        Parameters
        ----------
        project : Project
            The open project.
        out_of_view_seeds : mapping of int to Seed
            By spine: the seeds that have a ring. Those of the displayed frame are numbered in every slice.
        """
        if not self.is_visible:
            return
        self._is_outdated = self._is_placing
        if self._is_placing:
            return
        frame = self._navigation.frame
        z = self._navigation.z if project.series.is_stack and not self._is_3d else None
        ringed_spines = [spine for spine, seed in out_of_view_seeds.items() if seed.frame == frame]
        captions = list_captions(project, frame, z, ringed_spines)
        place_captions = self._prepare_layout(project, captions)
        self._is_placing = True
        self._layout_plane = frame, self._navigation.z
        draw_captions = partial(self._draw_captions, self._layer, captions)
        self._workspace.background.submit(place_captions, draw_captions, self._finish_placing)

    def clear_points(self) -> None:
        """Erase the numbers, and discard a layout that is being computed."""
        self._is_outdated = self._is_placing
        super().clear_points()

    def _finish_placing(self) -> None:
        self._is_placing = False
        if self._is_outdated:
            self.outdated.emit()

    def _draw_captions(self, layer: Any, captions: Captions, positions_px: Mapping[int, Array]) -> None:
        if self._is_outdated or self._workspace.is_closed or layer is not self.layer:
            return
        points = [
            (self._get_plane_index(captions[spine][0].position.optional_z_slices), *position_px)
            for spine, position_px in positions_px.items()
        ]
        texts = [captions[spine][1] for spine in positions_px]
        is_text_current = len(layer.data) == len(texts) and layer.text.values.tolist() == texts
        self._set_points(points)
        if len(layer.data) and not is_text_current:
            colours = {"array": [get_spine_colour(spine) for spine in positions_px]}
            layer.text = {"string": texts, "color": colours, "size": _FONT_SIZE_POINTS, "anchor": "center"}

    def _prepare_layout(self, project: Project, captions: Captions) -> Callable[[], dict[int, Array]]:
        """Return a worker task for the current view. It returns (y, x) in pixels of each caption that fits."""
        series = project.series
        corner_px, far_corner_px, zooms = compute_visible_region(self._viewer, self._workspace.display.layer)
        pixel_size_um = series.grid.pixel_size
        max_gap_px = max(_MAX_GAP_PX / zooms.mean(), _MIN_MAX_GAP_UM / pixel_size_um)
        limits_px = np.array(series.plane_shape)
        if self._is_3d:  # the camera can turn, so the numbers are placed as seen from above
            corner_px, far_corner_px = np.zeros(2), limits_px
        padding_px = min(max_gap_px, limits_px.max())  # beyond the image's border
        corner_px, far_corner_px = np.clip([corner_px, far_corner_px], -padding_px, limits_px + padding_px).astype(int)
        spines = [
            spine
            for spine, (head, _) in captions.items()
            if ((corner_px <= head.position.yx_px) & (head.position.yx_px < far_corner_px)).all()
        ]
        selected_spine = self._navigation.selected_spine
        if len(spines) > (_MAX_3D_NUMBER_COUNT if self._is_3d else _MAX_NUMBER_COUNT):
            spines = [spine for spine in spines if spine == selected_spine]
        spines.sort(key=lambda spine: not captions[spine][1].isdigit())  # present spines have priority
        frame = self._navigation.frame
        z = self._navigation.z

        def place_captions() -> dict[int, Array]:
            if not spines:
                return {}
            plane = series.read_plane(frame, z).astype(np.float32)
            window = Patch(int(corner_px[0]), int(corner_px[1]), np.empty(far_corner_px - corner_px, bool))
            pixels = Patch(window.top, window.left, window.crop_image(plane, fill_value=np.nan))
            character_counts = np.array([(1, len(captions[spine][1])) for spine in spines])
            sizes_px = (character_counts * _CHARACTER_SIZE_PX + _SPACING_PX) / zooms
            heads = [captions[spine][0] for spine in spines]
            layout = place_spine_numbers(pixels, heads, sizes_px, HEAD_RADIUS_UM / pixel_size_um, max_gap_px)
            return {spines[index]: layout.centres[index] + corner_px for index in layout.placed_indices}

        return place_captions

    def _create_layer(self, project: Project, image: Any) -> Any:
        return create_points_layer(
            "Spine numbers", image, 3, size=1, face_color="transparent", border_color="transparent"
        )
