"""The seed from which a spine is tracked, and the segmentation of one spine in one frame."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from spinetrace.core.image.measurement_records import (
    LegacyMeasurement,
    Measurement,
    SpineMeasurement,
    TrackingDiagnostics,
)
from spinetrace.core.image.position import Position
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.distance import compute_signed_distance, find_deepest_point
from spinetrace.core.numerics.patch import Patch

PresenceState = Literal["present", "absent", "unobservable"]
SegmentationSource = Literal["tracked", "accepted", "drawn", "marked"]
"""By the tracker; by the tracker and accepted by the user; drawn by the user; or only the state set by the user."""


@dataclass(frozen=True, eq=False)
class Seed:
    """A point in one frame from which tracking starts. Seeds compare and hash by identity.

    Attributes
    ----------
    frame : int
        Index of the frame.
    position : Position
        A point on the spine head. In a z-stack, one with no depth stands for the slice of highest intensity.
    initial_mask : Patch or None
        An approximate boolean mask in image pixels, which initializes the shape.
    is_proposed : bool
        Whether the detector created the seed, rather than the user.
    """

    frame: int
    position: Position
    initial_mask: Patch | None = None
    is_proposed: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class SliceExtent:
    """The extent of a segmentation along z.

    Attributes
    ----------
    head_z_slices : float
        Depth of the centre of the head.
    first_slice, last_slice : int
        Both inclusive.
    voxels : (slices, rows, columns) bool or None
        The mask in each slice, if it was given slice by slice.
    """

    head_z_slices: float
    first_slice: int
    last_slice: int
    voxels: Array | None = None

    @property
    def slices(self) -> range:
        """The indices of the occupied slices."""
        return range(self.first_slice, self.last_slice + 1)


@dataclass(frozen=True, eq=False, slots=True)
class Segmentation:
    """The result for one spine in one frame. Instances are immutable, and compare by identity.

    Attributes
    ----------
    mask : Patch or None
        Boolean, in image pixels. None if the spine is absent or outside the field.
    state : PresenceState
        Present, absent or unobservable.
    y_px, x_px : float
        Centre of the head in image pixels, or the expected position of a spine that is not present.
    confidence : float
        From 0 to 1.
    source : SegmentationSource
        Whether the tracker or the user determined it.
    effective_sample_size : float
        Of the particle weights, or NaN.
    probability_map : Patch or None
        Posterior probability that each grid pixel belongs to the spine, scaled from 0 to 255.
    is_saturated : bool
        Whether the detector clipped the spine's intensity.
    class_probabilities : mapping of str to float
        By shape class.
    depth : SliceExtent or None
        Only in a z-stack.
    diagnostics : TrackingDiagnostics or None
        None unless the tracker produced the segmentation.
    measurement : Measurement or None
        None until a present spine is measured, and for objects other than spines.
    """

    mask: Patch | None
    state: PresenceState
    y_px: float
    x_px: float
    confidence: float
    source: SegmentationSource = "tracked"
    effective_sample_size: float = math.nan
    probability_map: Patch | None = None
    is_saturated: bool = False
    class_probabilities: Mapping[str, float] = field(default_factory=dict)
    depth: SliceExtent | None = None
    diagnostics: TrackingDiagnostics | None = None
    measurement: Measurement | None = None

    @classmethod
    def from_drawn_mask(cls, mask: Patch, depth: SliceExtent | None = None) -> Segmentation:
        """Create a user-drawn segmentation, with its head at the point furthest inside the mask.

        Parameters
        ----------
        mask : Patch
            Boolean and not empty, in image pixels.
        depth : SliceExtent, optional
            Its extent in a z-stack.
        """
        y, x = find_deepest_point(compute_signed_distance(mask.values)) + np.array([mask.top, mask.left])
        return cls(mask, "present", float(y), float(x), 1.0, "drawn", depth=depth)

    @classmethod
    def from_marked_position(cls, position: Position) -> Segmentation:
        """Create a segmentation that the user marked as present at `position`. It has no mask until one is fitted."""
        z_slices = position.z_slices
        depth = SliceExtent(z_slices, round(z_slices), round(z_slices)) if position.has_depth else None
        return cls(None, "present", position.y_px, position.x_px, 1.0, "marked", depth=depth)

    @property
    def position(self) -> Position:
        """The centre of the head. It has a depth only if `depth` is set."""
        return Position.from_yx(self.y_px, self.x_px, self.depth.head_z_slices if self.depth else None)

    @property
    def presence_probability(self) -> float:
        """The probability that the spine exists. A state that the user set is certain, or NaN if unobservable."""
        state_probability = {"present": 1.0, "absent": 0.0, "unobservable": math.nan}[self.state]
        if self.is_fixed or self.diagnostics is None or self.diagnostics.presence_probability is None:
            return state_probability
        return self.diagnostics.presence_probability

    @property
    def event_probability(self) -> float:
        """The probability of the gain or loss that this absence implies. NaN if none, or if the user set the state."""
        if self.is_fixed or self.diagnostics is None or self.diagnostics.event_probability is None:
            return math.nan
        return self.diagnostics.event_probability

    @property
    def current_measurement(self) -> SpineMeasurement | None:
        """The measurement, if the current photometry version made it."""
        return self.measurement if isinstance(self.measurement, SpineMeasurement) else None

    @property
    def legacy_measurement(self) -> LegacyMeasurement | None:
        """The measurement, if photometry 1 made it."""
        return self.measurement if isinstance(self.measurement, LegacyMeasurement) else None

    @property
    def is_out_of_focus(self) -> bool:
        """The measurement's flag, or the tracker's if the spine was not measured."""
        if self.measurement:
            return self.measurement.is_out_of_focus
        return self.diagnostics is not None and self.diagnostics.is_blurred

    def has_common_slice(self, other: Segmentation) -> bool:
        """Return whether the z extents overlap. True if either is unknown."""
        extent, other_extent = self.depth, other.depth
        return (
            extent is None
            or other_extent is None
            or (extent.first_slice <= other_extent.last_slice and other_extent.first_slice <= extent.last_slice)
        )

    def get_slice_mask(self, z: int) -> Patch | None:
        """Return the mask in slice `z`, or None if the segmentation does not occupy that slice."""
        mask, depth = self.mask, self.depth
        if mask is None or depth is None:
            return mask
        if z not in depth.slices:
            return None
        return mask if depth.voxels is None else Patch(mask.top, mask.left, depth.voxels[z - depth.first_slice])

    def replace_state(self, state: PresenceState) -> Segmentation:
        """Return a copy that is not present, and so has no measurement or diagnostics.

        Parameters
        ----------
        state : PresenceState
            "absent" also removes the mask; "unobservable" preserves it.
        """
        unmeasured = replace(self, state=state, is_saturated=False, diagnostics=None, measurement=None)
        return replace(unmeasured, mask=None, probability_map=None) if state == "absent" else unmeasured

    def apply_user_state(self, state: PresenceState) -> Segmentation:
        """Return a copy with a state that the user set, and the source "marked".

        Parameters
        ----------
        state : PresenceState
            If it changes to "present", the copy has no mask until one is fitted.
        """
        if state == "present":
            if self.state == state:
                return self.apply_fit_to_mark(self)
            return Segmentation.from_marked_position(self.position)
        return replace(self.replace_state(state), source="marked", confidence=1.0)

    def apply_fit_to_mark(self, fit: Segmentation) -> Segmentation:
        """Return a fitted segmentation with the state "present", which the user set.

        Parameters
        ----------
        fit : Segmentation
            The tracker's result for this mark. If it has no mask, only the marked position is preserved.
        """
        if fit.mask:
            return replace(fit, state="present", source="marked")
        return Segmentation.from_marked_position(self.position)

    @property
    def is_fixed(self) -> bool:
        """Whether the user set the state, so that tracking must not change it."""
        return self.source != "tracked"

    @property
    def is_anchor(self) -> bool:
        """Whether tracking is initialized from this segmentation."""
        return self.is_checked and self.state == "present" and self.mask is not None

    @property
    def is_mark(self) -> bool:
        """Whether the user marked the spine as present and the tracker determines the mask."""
        return self.source == "marked" and self.state == "present"

    @property
    def is_checked(self) -> bool:
        """Whether the user confirmed both the state and the mask."""
        return self.is_fixed and not self.is_mark
