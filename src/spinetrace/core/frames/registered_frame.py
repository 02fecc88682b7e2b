"""One frame, registered to its template and decomposed with the template's shafts."""

import math
from functools import cached_property

import numpy as np

from spinetrace.core.dendrite.shaft import refit_shafts
from spinetrace.core.dendrite.tube import Tube
from spinetrace.core.frames.dendrites import AttachmentPoint, find_attachment_point
from spinetrace.core.frames.occluded_dendrites import estimate_shaft_depths
from spinetrace.core.frames.slab_decomposition import SlabDecomposition
from spinetrace.core.frames.template import Alignment
from spinetrace.core.image.binned_frame import SLAB_HALF_THICKNESS_UM, BinnedFrame
from spinetrace.core.image.grid import MICRON
from spinetrace.core.image.missing_data import find_true_runs
from spinetrace.core.image.position import Position
from spinetrace.core.numerics.compiled import Array

_SHAFT_RADIUS_Z_UM = 2.0  # extent of a shaft's intensity above and below its centre line
_MAX_EXCESS_BLUR_SIGMA = 0.2 * MICRON  # a frame with more blur than this over its template is flagged
_BLUR_VARIANCE_NOISE = (0.1 * MICRON) ** 2  # uncertainty of the estimated blur variance
_MIN_SEGMENT_LENGTH = 1.0 * MICRON  # of the segment of a shaft inside a slab


class RegisteredFrame:
    """A frame with its alignment. Each slab is decomposed on first use.

    Parameters
    ----------
    binned : BinnedFrame
        The pixels on the working grid.
    alignment : Alignment
        The registration of the frame to its template.
    """

    def __init__(self, binned: BinnedFrame, alignment: Alignment) -> None:
        self.binned = binned
        self.alignment = alignment
        self.index = binned.index
        self.is_stack = binned.is_stack
        self.z_step = binned.z_step
        self._slabs: dict[int, SlabDecomposition] = {}

    @cached_property
    def full_decomposition(self) -> SlabDecomposition:
        """The decomposition of the sum projection. Its tubes correspond to the template's, point for point."""
        template, warp, *_ = self.alignment
        plane = self.binned.sum_projection
        tubes = [tube._replace(line=warp(tube.line)) for tube in template.shafts.tubes]
        axons = [axon._replace(line=warp(axon.line)) for axon in template.shafts.axons]
        return SlabDecomposition(plane, refit_shafts(plane, tubes, axons))

    @cached_property
    def shaft_depths(self) -> list[Array]:
        """The depth in slices along each tube, followed by each axon."""
        tubes = self.full_decomposition.shafts.tubes + self.full_decomposition.shafts.axons
        if not self.is_stack:
            return [np.zeros(len(tube.line)) for tube in tubes]
        return estimate_shaft_depths(self.binned, tubes)

    @property
    def excess_blur_sigma(self) -> float:
        """σ of the blur in excess of the template, in grid pixels. 0 for a sharper frame and for a z-stack."""
        return 0.0 if self.is_stack else math.sqrt(max(self.blur_variance, 0))

    @property
    def blur_variance(self) -> float:
        """The excess blur variance, shrunk towards 0 within its noise. Negative for a sharper frame."""
        variance = self.alignment.blur_variance
        return variance**3 / (variance**2 + _BLUR_VARIANCE_NOISE**2)

    @property
    def is_blurred(self) -> bool:
        """Whether the frame is out of focus relative to its template."""
        return self.excess_blur_sigma > _MAX_EXCESS_BLUR_SIGMA

    def find_attachment_point(self, position: Position) -> AttachmentPoint | None:
        """Return where a spine whose head is at `position` attaches to a shaft, or None if it attaches to none."""
        head = self.binned.series.grid.to_grid(position.yx_px)
        z = self.binned.estimate_peak_depth(head, position.optional_z_slices)
        z_offsets_um = [(depths - z) * self.z_step for depths in self.shaft_depths] if self.is_stack else []
        return find_attachment_point(self.alignment.template, self.alignment.warp.apply_inverse(head), z_offsets_um)

    def get_slab(self, z: float) -> SlabDecomposition:
        """Return the cached decomposition of the nearest slab.

        Parameters
        ----------
        z : float
            Depth in slices. Ignored for a single plane.
        """
        if not self.is_stack:
            return self.full_decomposition
        centre_slice = self.binned.get_slab_centre(z)
        if centre_slice not in self._slabs:
            plane = self.binned.compute_slab(z)
            shafts = self.full_decomposition.shafts
            tube_count = len(shafts.tubes)
            tubes = self._crop_to_slab(shafts.tubes, self.shaft_depths[:tube_count], centre_slice)
            axons = self._crop_to_slab(shafts.axons, self.shaft_depths[tube_count:], centre_slice)
            self._slabs[centre_slice] = SlabDecomposition(plane, refit_shafts(plane, tubes, axons))
        return self._slabs[centre_slice]

    def _crop_to_slab(self, tubes: list[Tube], depths: list[Array], z: int) -> list[Tube]:
        """Return the segments of `tubes` that contribute intensity to the slab centred at slice `z`."""
        return [
            tube.select_span(slice(start, stop))
            for tube, tube_depths in zip(tubes, depths, strict=True)
            for start, stop in find_true_runs(
                np.abs(tube_depths - z) * self.z_step < SLAB_HALF_THICKNESS_UM + _SHAFT_RADIUS_Z_UM
            )
            if stop - start > _MIN_SEGMENT_LENGTH
        ]
