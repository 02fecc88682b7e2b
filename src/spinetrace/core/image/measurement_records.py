"""Immutable records of what was estimated and measured for one spine in one frame.

Lengths are in image pixels and volumes in pixels², so the records stay valid if the pixel size is corrected.
Intensities are in the file's grey values. None means that a quantity does not apply, and NaN that it is undefined.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import ClassVar, NamedTuple, Self

import numpy as np

from spinetrace.core.numerics.compiled import Array


@dataclass(frozen=True, slots=True, kw_only=True)
class TrackingDiagnostics:
    """The tracker's assessment of its own segmentation.

    Attributes
    ----------
    expected_dice_error : float or None
        1 − the expected Dice coefficient under the posterior.
    presence_probability : float or None
        Posterior probability that the spine exists. Project formats 1 and 2 did not store it.
    is_blurred : bool
        Whether the frame has more blur than is typical of its series.
    is_registered : bool
        Whether the frame could be registered to an earlier frame.
    event_probability : float or None
        If the spine is missing on entering an imaging session: the calibrated probability of its nearest gain or loss.
    """

    expected_dice_error: float | None
    presence_probability: float | None
    is_blurred: bool
    is_registered: bool
    event_probability: float | None


class NoVolumeReason(StrEnum):
    """Why a present spine has no volume, in order of precedence. The values appear in the table."""

    NO_SHAFT = "no shaft"
    CUT_OFF = "cut off"
    STACK_EDGE = "edge of the stack"
    SATURATED = "saturated"
    TOO_FAINT = "too faint"


class ApertureTerms(NamedTuple):
    """Sums under the aperture weights. With `APERTURE_TERM_SIGNS` they add up to the spine's net intensity.

    Attributes
    ----------
    weighted_sum : float
        Of the file's grey values.
    clipped_intensity : float
        Of the intensity estimated to lie above the detector's ceiling.
    background, shaft_intensity, neighbour_intensity : float
        Of the background, the fitted shafts and the other segmented spines.
    """

    weighted_sum: float
    clipped_intensity: float
    background: float
    shaft_intensity: float
    neighbour_intensity: float


APERTURE_TERM_SIGNS = (1, 1, -1, -1, -1)


class ChannelMeasurement(NamedTuple):
    """Another channel, measured through the aperture weights of the tracked channel.

    Attributes
    ----------
    net_intensity : float
        Weighted sum, less the background, the shafts and the neighbours.
    reference_intensity : float or None
        Peak intensity of the reference segment of shaft. None if the spine has no reference.
    """

    net_intensity: float
    reference_intensity: float | None


@dataclass(frozen=True, slots=True, kw_only=True)
class SpineMeasurement:
    """The measurements of one spine that depend on a single frame. docs/measurements.md defines the quantities.

    Attributes
    ----------
    unpooled_volume_px : float
        `total_intensity` over `reference_intensity`, or NaN if there is a `no_volume_reason`. The table's `volume`
        is a different, less noisy estimate, pooled over the spine's frames.
    volume_error_px : float
        Standard deviation of the volume.
    no_volume_reason : NoVolumeReason or None
        None if the spine has a volume.
    total_intensity : float
        Integrated intensity of the whole spine, from wide weights that follow its mask.
    aperture_terms : ApertureTerms
        Sums under narrow weights at the head, or under the wide weights if the user drew the mask.
    aperture_efficiency : float
        The fraction of the head's typical weighted sum that missing pixels and this frame's blur leave.
    reference_intensity : float
        Peak intensity of the reference segment of shaft.
    mask_sum, mask_background : float
        Unweighted sum of the grey values inside the label, and the background of as many pixels.
    channels : mapping of int to ChannelMeasurement
        The other channels, by channel number.
    head_width_px, length_px, neck_length_px : float
        In the image plane.
    neck_width_px : float or None
        Only for a neck that is resolved.
    protrusion_px : float or None
        Only for a spine with a parent shaft.
    head_distance_px, shaft_thickness_px : float or None
        Only in a z-stack: from the shaft's surface to the centre of the head, and the depth of dye that
        `reference_intensity` represents.
    is_at_edge, is_out_of_focus, is_touching : bool
        The quality flags of the same names in the table.
    accepted_aperture_factor : float or None
        The pooled aperture factor when the user accepted the segmentation, or None while it is still pooled.
        If it is set, `neck_length_px` is also the pooled value of that time.
    """

    PHOTOMETRY_VERSION: ClassVar[int] = 2

    unpooled_volume_px: float
    volume_error_px: float
    no_volume_reason: NoVolumeReason | None
    total_intensity: float
    aperture_terms: ApertureTerms
    aperture_efficiency: float
    reference_intensity: float
    mask_sum: float
    mask_background: float
    channels: Mapping[int, ChannelMeasurement]
    head_width_px: float
    length_px: float
    neck_length_px: float
    neck_width_px: float | None
    protrusion_px: float | None
    head_distance_px: float | None
    shaft_thickness_px: float | None
    is_at_edge: bool
    is_out_of_focus: bool
    is_touching: bool
    accepted_aperture_factor: float | None = None

    def clear_volume(self) -> Self:
        """Return a copy with no volume, for a mask that is about to change."""
        return replace(self, unpooled_volume_px=math.nan)


class LegacyChannelMeasurement(NamedTuple):
    """The final values that photometry 1 stored for another channel.

    Attributes
    ----------
    intensity, volume_px : float
        As for the tracked channel.
    ratio : float
        `intensity` over that of the tracked channel.
    """

    intensity: float
    volume_px: float
    ratio: float


@dataclass(frozen=True, slots=True, kw_only=True)
class LegacyMeasurement:
    """The final values of photometry 1, as project formats 1 and 2 stored them.

    Only loading a project creates one. Its values enter the table unchanged: they are never pooled, and an edit to a
    neighbour does not invalidate them. Attributes that are not listed are those of `SpineMeasurement`.

    Attributes
    ----------
    unpooled_volume_px : float
        The table's volume, since photometry 1 pooled nothing. Format 1 stored no other value.
    channels : mapping of int to LegacyChannelMeasurement
        The other channels, by channel number.
    shaft_radius_px : float
        Apparent radius of the parent shaft, which indicates defocus.
    """

    PHOTOMETRY_VERSION: ClassVar[int] = 1

    unpooled_volume_px: float
    volume_error_px: float = math.nan
    total_intensity: float = math.nan
    channels: Mapping[int, LegacyChannelMeasurement] = field(default_factory=dict)
    head_width_px: float = math.nan
    length_px: float = math.nan
    neck_length_px: float = math.nan
    shaft_radius_px: float = math.nan
    is_at_edge: bool = False
    is_out_of_focus: bool = False
    is_touching: bool = False

    @property
    def has_only_volume(self) -> bool:
        """Whether the record comes from project format 1."""
        return math.isnan(self.total_intensity)

    def clear_volume(self) -> Self | None:
        """Return a copy with no volume, or None if the record holds nothing else."""
        return None if self.has_only_volume else replace(self, unpooled_volume_px=math.nan)


Measurement = SpineMeasurement | LegacyMeasurement


def collect_values[Record](records: Iterable[Record | None], get_value: Callable[[Record], float | None]) -> Array:
    """Return one field of each record as an array.

    Parameters
    ----------
    records : iterable
        Records, or None where a row has none.
    get_value : callable
        Returns the field of one record.

    Returns
    -------
    (records,) float64
        NaN where the record or its field is None.
    """
    return np.array([None if record is None else get_value(record) for record in records], float)
