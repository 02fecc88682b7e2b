"""The Preview layer, which outlines each clicked spine before tracking starts."""

from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
from qtpy.QtCore import Signal
from skimage.measure import find_contours

from spinetrace.core.image.segmentation import Seed
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.priors.shapes import ShapePrior
from spinetrace.io.kernels import compile_kernels
from spinetrace.project.seed_preview import segment_seed
from spinetrace.ui.layers.lines import LinesLayer
from spinetrace.ui.workspace import Workspace

type _ContoursBySeed = WeakKeyDictionary[Seed, list[Array]]


class PreviewLayer(LinesLayer):
    """Outlines the seeds of the displayed frame that have been selected. The outlines are not part of the project."""

    computed = Signal()
    """`pending_count` has decreased."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace, "Preview", "yellow", width_um=0.04)
        self._contours: _ContoursBySeed = WeakKeyDictionary()
        self._contour_inputs: tuple[Series, ShapePrior] | None = None
        self.pending_count = 0
        """The number of outlines that are being computed."""

    def start_previewing(self) -> None:
        """Show the layer unless tracking has begun, and analyse the displayed frame ahead of the first click."""
        project = self._document.require_project()
        if project.state.segmentations or not project.object_kind.is_spine:
            return
        self.show()
        analyse_frame = partial(project.create_tracking_model().analyse_frame, self._navigation.frame)

        def prepare_frame() -> None:
            compile_kernels()
            analyse_frame()

        self._workspace.background.submit(prepare_frame)

    def update_points(self) -> None:
        """Draw the outlines of the displayed frame, and start to compute that of the selected seed."""
        project = self._document.project
        if project is None or not self.is_visible:
            return
        if project.state.segmentations or project.state.pending or not project.object_kind.is_spine:
            self.hide()
            return
        if self._contour_inputs != (project.series, project.prior):
            self._contour_inputs = project.series, project.prior
            self._contours = WeakKeyDictionary()  # running tasks write to the previous one
        seeds = project.state.seeds
        spine = self._navigation.selected_spine
        if spine is not None and spine in seeds and seeds[spine] not in self._contours:
            self._contours[seeds[spine]] = []
            segment = partial(segment_seed, project.create_tracking_model(), dict(seeds), spine)

            def compute_mask() -> Patch | None:
                compile_kernels()
                return segment()

            self.pending_count += 1
            self._workspace.background.submit(
                compute_mask, partial(self._store_mask, self._contours, seeds[spine]), self._finish_computing
            )
        frame = self._navigation.frame
        self._set_lines(
            [line for seed in seeds.values() if seed.frame == frame for line in self._contours.get(seed, ())]
        )
        super().update_points()

    def remove(self) -> None:
        """Remove the napari layer and release the series."""
        super().remove()
        self._contour_inputs = None

    def _finish_computing(self) -> None:
        self.pending_count -= 1
        self.computed.emit()

    def _store_mask(self, contours: _ContoursBySeed, seed: Seed, mask: Patch | None) -> None:
        if mask and not self._workspace.is_closed:
            padded = mask.pad_values(1)
            corner = np.array([padded.top, padded.left])
            contours[seed] = [line + corner for line in find_contours(padded.values, 0.5)]
            self.update_points()
