"""The Seeds layer: one point for each spine, which the user adds, moves and deletes."""

from typing import Any

import numpy as np
import pandas as pd

from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import Seed
from spinetrace.plotting.overlays import get_spine_colour
from spinetrace.project import edits
from spinetrace.project.project import Project
from spinetrace.ui.layers.base import EditablePointsLayer
from spinetrace.ui.layers.factories import convert_to_pixels, create_points_layer


class SeedsLayer(EditablePointsLayer):
    """Shows each seed in its own frame and slice. The feature "spine" is 0 for a point that the user has just added."""

    def select_seed(self, spine: int) -> None:
        """Bring a seed into view and select its point, ready to be moved or deleted.

        Parameters
        ----------
        spine : int
            The number of the seed's spine.
        """
        project = self._document.require_project()
        seeds = project.state.seeds
        seed = seeds[spine]
        self._navigation.select_spine(spine)
        self._navigation.show_frame(seed.frame, get_slice_index(seed, project))
        self._navigation.centre_camera(seed.position.y_px, seed.position.x_px)
        self.activate_tool("select")
        self._layer.selected_data = {list(seeds).index(spine)}

    def get_out_of_view_seeds(self, project: Project) -> dict[int, Seed]:
        """Return, by spine, the seeds in other frames or slices. There are none if the layer is hidden.

        Parameters
        ----------
        project : Project
            Supplies the seeds.
        """
        is_3d = self._viewer.dims.ndisplay == 3
        if not self.is_visible or (is_3d and not project.series.is_stack):
            return {}
        frame = self._navigation.frame
        z = self._navigation.z
        return {
            spine: seed
            for spine, seed in project.state.seeds.items()
            if seed.frame != frame or (not is_3d and get_slice_index(seed, project) != z)
        }

    def _create_layer(self, project: Project, image: Any) -> Any:
        style = {"size": convert_to_pixels(0.25, project), "canvas_size_limits": (7, 40), "border_color": "black"}
        return create_points_layer("Seeds", image, len(project.series.source_shape), "spine", **style)

    def _write_points(self, layer: Any, project: Project) -> None:
        seeds = project.state.seeds
        points = self._convert_to_layer_data([_get_point(seed, project) for seed in seeds.values()])
        if np.array_equal(layer.data, points) and layer.features["spine"].tolist() == list(seeds):
            return  # each assignment to a layer takes milliseconds
        was_visible = layer.visible
        try:
            if not was_visible:  # a hidden layer keeps the indices of deleted points
                layer.visible = True
            layer.selected_data = set()
            layer.data = points
            layer.features = pd.DataFrame({"spine": np.array(list(seeds), int)})
            layer.feature_defaults = {"spine": 0}
            if seeds:
                layer.face_color = [get_spine_colour(spine) for spine in seeds]
        finally:
            if not was_visible:
                layer.visible = False

    def _apply_user_changes(self) -> None:
        layer = self.layer
        project = self._document.project
        if layer is None or project is None:
            return
        unmatched_seeds = dict(project.state.seeds)
        with self._notifier.catch_input_errors():
            for spine, point in zip(layer.features["spine"].tolist(), layer.data.tolist(), strict=True):
                frame, *z, y, x = point
                old_seed = unmatched_seeds.pop(spine, None)
                new_seed = Seed(round(frame), Position.from_yx(round(y, 2), round(x, 2), *z))
                if old_seed is None:
                    self._navigation.select_spine(self._document.apply_edit(edits.add_spine, new_seed))
                elif not np.allclose(self._convert_to_layer_data([_get_point(old_seed, project)]), point, atol=0.01):
                    self._document.apply_edit(edits.move_seed, spine, new_seed)
            if unmatched_seeds:
                self._document.apply_edit(edits.delete_spines, list(unmatched_seeds))
        self.update_points()


def get_slice_index(seed: Seed, project: Project) -> int:
    """Return the slice in which a seed is drawn.

    Parameters
    ----------
    seed : Seed
        If it has no z, it is drawn in the middle slice.
    project : Project
        Gives the number of slices.
    """
    series = project.series
    return round(seed.position.z_slices) if seed.position.has_depth else series.slice_count // 2


def _get_point(seed: Seed, project: Project) -> tuple[float, float, float, float]:
    """Return the TZYX position at which `seed` is drawn, in pixels."""
    return seed.frame, get_slice_index(seed, project), seed.position.y_px, seed.position.x_px
