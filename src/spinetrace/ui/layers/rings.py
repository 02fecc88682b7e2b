"""The layer of rings, which mark the seeds of other frames and slices so that no spine is seeded twice."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from qtpy.QtCore import Signal

from spinetrace.core.frames.series_model import SeriesModel
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.kernels import compile_kernels
from spinetrace.plotting.overlays import get_spine_colour
from spinetrace.project.project import Project
from spinetrace.project.seed_registration import register_seeds
from spinetrace.ui.layers.base import OverlayLayer
from spinetrace.ui.layers.factories import convert_to_pixels, create_points_layer
from spinetrace.ui.workspace import Workspace

_OTHER_SLICE_ALPHA = 0.8
_OTHER_FRAME_ALPHA = 0.5


class RingsLayer(OverlayLayer):
    """Draws a ring at each spine's tracked position, or at its seed's registered position if it is not tracked."""

    seeds_registered = Signal()
    """A background registration has ended, so `update_points` has new positions to draw."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._series_model: SeriesModel | None = None
        self._registered_positions: dict[Seed, tuple[int, Array]] = {}
        """By seed: the frame that it was last registered to, and (y, x) there in pixels."""
        self._is_registering = False

    def update_points(self, project: Project, seeds: Mapping[int, Seed]) -> None:
        """Draw the rings in the displayed frame.

        Parameters
        ----------
        project : Project
            The open project.
        seeds : mapping of int to Seed
            By spine: the seeds in other frames or slices.
        """
        if not self.is_visible:
            return
        frame = self._navigation.frame
        points = []
        colours = []
        for spine, seed in self._move_seeds_to_frame(project, seeds, frame).items():
            position = seed.position
            points.append((self._get_plane_index(position.optional_z_slices), position.y_px, position.x_px))
            colours.append(
                (*get_spine_colour(spine), _OTHER_SLICE_ALPHA if seed.frame == frame else _OTHER_FRAME_ALPHA)
            )
        self._set_points(points)
        if len(self._layer.data) and not np.allclose(self._layer.border_color, colours):
            self._layer.border_color = colours

    def remove(self) -> None:
        """Remove the napari layer and discard the registered positions."""
        super().remove()
        self._registered_positions.clear()
        self._series_model = None

    def _create_layer(self, project: Project, image: Any) -> Any:
        size_px = convert_to_pixels(1.0, project)
        return create_points_layer(
            "Seeds elsewhere", image, 3, size=size_px, face_color="transparent", border_width=0.08
        )

    def _move_seeds_to_frame(self, project: Project, seeds: Mapping[int, Seed], frame: int) -> dict[int, Seed]:
        """Return `seeds` at their tracked positions in `frame`, or else at their latest registered positions."""
        moved_seeds = dict(seeds)
        untracked_seeds = {}
        for spine, seed in seeds.items():
            if seed.frame == frame:
                continue
            if segmentation := project.state.segmentations.get((spine, frame)):
                moved_seeds[spine] = replace(seed, position=segmentation.position)
            elif project.object_kind.is_spine:
                untracked_seeds[spine] = seed
        if untracked_seeds and project.series_model is not self._series_model:
            self._series_model = project.series_model
            self._registered_positions.clear()
        outdated_seeds = {}
        for spine, seed in untracked_seeds.items():
            registered_frame, (y, x) = self._registered_positions.get(seed, (seed.frame, seed.position.yx_px))
            moved_seeds[spine] = replace(seed, position=replace(seed.position, y_px=y, x_px=x))
            if registered_frame != frame:
                outdated_seeds[spine] = seed
        if outdated_seeds and not self._is_registering:
            self._start_registration(project.series_model, outdated_seeds, frame)
        return moved_seeds

    def _start_registration(self, series_model: SeriesModel, seeds: Mapping[int, Seed], frame: int) -> None:
        def compute_positions() -> dict[int, Array]:
            """Register the seeds to `frame`. This runs on the worker thread."""
            compile_kernels()
            return register_seeds(series_model, seeds, frame)

        def store_positions(positions_px: Mapping[int, Array]) -> None:
            """Cache the registered positions, unless the series model has been replaced meanwhile."""
            if series_model is self._series_model:
                for spine, seed in seeds.items():
                    self._registered_positions[seed] = frame, positions_px.get(spine, seed.position.yx_px)
            # Posted, so that it runs after `on_finished` and can start a registration for a newer frame.
            self._workspace.background.post_to_gui_thread(self.seeds_registered.emit)

        def on_finished() -> None:
            """Allow the next registration to start."""
            self._is_registering = False

        self._is_registering = True
        self._workspace.background.submit(compute_positions, store_positions, on_finished)
