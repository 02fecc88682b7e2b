"""Measures the spines of one slab of one frame. docs/measurements.md defines each quantity."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spinetrace.core.frames.dendrites import AttachmentPoint
from spinetrace.core.frames.registered_frame import RegisteredFrame
from spinetrace.core.image.grid import MICRON
from spinetrace.core.image.measurement_records import (
    ApertureTerms,
    ChannelMeasurement,
    NoVolumeReason,
    SpineMeasurement,
)
from spinetrace.core.image.segmentation import Segmentation
from spinetrace.core.measure.aperture_photometry import (
    AperturePhotometry,
    ApertureSum,
    ChannelPhotometry,
    compute_blur_attenuation,
    compute_mask_sums,
)
from spinetrace.core.measure.geometry import SpineGeometry, measure_geometry
from spinetrace.core.measure.morphometry_3d import estimate_shaft_thickness
from spinetrace.core.measure.reference import ReferenceIntensities
from spinetrace.core.measure.total_photometry import TotalPhotometry


class Parameters(NamedTuple):
    """The error model of a volume, and the limits beyond which a spine has none."""

    volume_error_per_dice_error: float = 0.3  # relative σ of a volume, for each unit of expected Dice error
    min_volume_error: float = 0.055  # relative σ
    max_neighbour_overlap: float = 0.02  # fraction of a spine's aperture, above which it is flagged as touching
    # Of a head's intensity. A curve shrinks from missing pixels, so more is missing than its profile shows.
    min_observed_fraction: float = 0.88
    min_observed_fraction_at_border: float = 0.75  # the border usually cuts a spine alike in every frame
    border_width_grid: float = 0.6 * MICRON
    max_clipped_fraction: float = 0.6  # of a head's intensity, in pixels at the detector's saturation level
    min_snr: float = 2.0  # the net weighted sum, in units of its σ


PARAMETERS = Parameters()


class SlabMeasurer:
    """Photometry and morphometry of the spines in one slab. It changes no mask.

    Parameters
    ----------
    registered_frame : RegisteredFrame
        The registered frame.
    z_slices : float
        A depth within the slab.
    segmentations : mapping of int to Segmentation
        The segmentations to measure and those of their neighbours, by spine.
    profile_blur_grid : float
        Standard deviation of the Gaussian that turns a mask into a fluorescence profile.
    psf_sigma_grid : float or None
        Standard deviation of the point spread function. None takes the value fitted to the brightest shaft.

    Attributes
    ----------
    total_photometry : TotalPhotometry
        The total intensity and the profile of each spine.
    aperture_photometry : AperturePhotometry
        The weighted sums in the slab.
    """

    def __init__(
        self,
        registered_frame: RegisteredFrame,
        z_slices: float,
        segmentations: Mapping[int, Segmentation],
        profile_blur_grid: float,
        psf_sigma_grid: float | None,
    ) -> None:
        template = registered_frame.alignment.template
        series = registered_frame.binned.series
        if psf_sigma_grid is None:
            psf_sigma_grid = template.blur_sigma if template.shafts.tubes else math.nan
        self._registered_frame = registered_frame
        self._z_slices = z_slices
        self._psf_sigma_grid = psf_sigma_grid
        self._slab = registered_frame.get_slab(z_slices)
        self._grid = series.grid
        self.total_photometry = TotalPhotometry(self._slab, self._grid, segmentations, profile_blur_grid)
        self.aperture_photometry = AperturePhotometry(self._slab, self.total_photometry)
        self._references = ReferenceIntensities(registered_frame)
        self._channels = {
            number: ChannelPhotometry(registered_frame, z_slices, number, self.total_photometry)
            for number in sorted(series.other_channels)
        }

    def measure_geometry(self, spine: int, segmentation: Segmentation, parent: AttachmentPoint | None) -> SpineGeometry:
        """Locate a spine's base and measure its lengths, from its 2D mask.

        Parameters
        ----------
        spine : int
            The spine's number.
        segmentation : Segmentation
            Its segmentation, which must have a mask.
        parent : AttachmentPoint or None
            Where it attaches to its shaft.
        """
        profile = self.total_photometry.profiles[spine]
        head_grid = self.total_photometry.head_positions_grid[spine]
        return measure_geometry(
            self._registered_frame, self._slab, segmentation, profile, head_grid, parent, self._psf_sigma_grid
        )

    def measure_spine(
        self, spine: int, segmentation: Segmentation, geometry: SpineGeometry, reference: AttachmentPoint | None
    ) -> Segmentation:
        """Return `segmentation` with a new `measurement` and `is_saturated`.

        Parameters
        ----------
        spine : int
            The spine's number.
        segmentation : Segmentation
            Its segmentation. In a z-stack, the unweighted sums are taken inside its 3D label.
        geometry : SpineGeometry
            The result of `measure_geometry`.
        reference : AttachmentPoint or None
            The centre of the segment of shaft that normalizes the volume, usually the spine's attachment point.
        """
        registered_frame = self._registered_frame
        head_grid = self.total_photometry.head_positions_grid[spine]
        total_intensity = self.total_photometry.total_intensities[spine]
        aperture_sum = self.aperture_photometry.compute_sum(spine, segmentation)
        reference_intensity = self._references.get_intensity(reference) if reference else math.nan
        clipped_fraction = self._compute_clipped_fraction(spine, aperture_sum)
        is_at_stack_edge = not registered_frame.binned.is_depth_in_range(
            head_grid, segmentation.position.z_slices, margin=-0.5
        )
        no_volume_reason = self._find_no_volume_reason(
            spine, aperture_sum, reference_intensity, clipped_fraction, is_at_stack_edge
        )
        pixel_area_grid = self._grid.zoom**2
        volume_per_intensity = math.nan if no_volume_reason else 1 / (reference_intensity * pixel_area_grid)
        mask_sum, mask_background = compute_mask_sums(registered_frame, self._z_slices, segmentation, head_grid)
        measurement = SpineMeasurement(
            unpooled_volume_px=total_intensity * volume_per_intensity,
            volume_error_px=volume_per_intensity
            * _estimate_intensity_error(segmentation, aperture_sum, total_intensity),
            no_volume_reason=no_volume_reason,
            total_intensity=total_intensity / pixel_area_grid,
            aperture_terms=ApertureTerms._make(term / pixel_area_grid for term in aperture_sum.terms),
            aperture_efficiency=aperture_sum.observed_fraction
            * compute_blur_attenuation(registered_frame.blur_variance),
            reference_intensity=reference_intensity,
            mask_sum=mask_sum,
            mask_background=mask_background,
            channels=self._measure_channels(aperture_sum, reference),
            head_width_px=geometry.head_width_grid / self._grid.zoom,
            length_px=geometry.length_grid / self._grid.zoom,
            neck_length_px=geometry.neck_length_grid / self._grid.zoom,
            neck_width_px=self._convert_to_pixels(geometry.neck_width_grid),
            protrusion_px=self._convert_to_pixels(geometry.protrusion_grid),
            head_distance_px=self._convert_to_pixels(geometry.head_distance_grid),
            shaft_thickness_px=self._convert_to_pixels(self._measure_shaft_thickness(reference)),
            is_at_edge=geometry.is_at_edge,
            is_out_of_focus=bool(is_at_stack_edge or registered_frame.is_blurred),
            is_touching=self.total_photometry.overlap_fractions[spine] > PARAMETERS.max_neighbour_overlap,
        )
        is_saturated = clipped_fraction > 0 or self._is_shaft_saturated(spine)
        return replace(segmentation, measurement=measurement, is_saturated=is_saturated)

    def _convert_to_pixels(self, length_grid: float | None) -> float | None:
        return None if length_grid is None else length_grid / self._grid.zoom

    def _find_no_volume_reason(
        self,
        spine: int,
        aperture_sum: ApertureSum,
        reference_intensity: float,
        clipped_fraction: float,
        is_at_stack_edge: bool,
    ) -> NoVolumeReason | None:
        """Return the first condition for a volume that the spine fails, or None."""
        head_grid = self.total_photometry.head_positions_grid[spine]
        is_at_border = min(*head_grid, *(self._slab.signal.shape - head_grid)) < PARAMETERS.border_width_grid
        min_fraction = PARAMETERS.min_observed_fraction_at_border if is_at_border else PARAMETERS.min_observed_fraction
        if not reference_intensity > 0:
            return NoVolumeReason.NO_SHAFT
        if aperture_sum.observed_fraction < min_fraction:
            return NoVolumeReason.CUT_OFF
        if is_at_stack_edge:
            return NoVolumeReason.STACK_EDGE
        if clipped_fraction > PARAMETERS.max_clipped_fraction:
            return NoVolumeReason.SATURATED
        if not (
            aperture_sum.net_intensity > PARAMETERS.min_snr * aperture_sum.standard_error
            and self.total_photometry.total_intensities[spine] > 0
        ):
            return NoVolumeReason.TOO_FAINT
        return None

    def _measure_channels(
        self, aperture_sum: ApertureSum, reference: AttachmentPoint | None
    ) -> dict[int, ChannelMeasurement]:
        """Measure each other channel through the weights of `aperture_sum`."""
        return {
            number: ChannelMeasurement(
                net_intensity=channel.compute_net_intensity(aperture_sum) / self._grid.zoom**2,
                reference_intensity=channel.reference_intensities.get_intensity(reference) if reference else None,
            )
            for number, channel in self._channels.items()
        }

    def _measure_shaft_thickness(self, reference: AttachmentPoint | None) -> float | None:
        """Return the depth of dye at `reference` in grid pixels. None for a single plane, or with no reference."""
        if reference is None or not self._registered_frame.is_stack:
            return None
        relative_width = reference.shaft.width[reference.reference_slice].mean()
        radius_grid = reference.template.get_shaft_radius(reference.tube_index, self._psf_sigma_grid) * relative_width
        return estimate_shaft_thickness(self._registered_frame, reference, radius_grid)

    def _compute_clipped_fraction(self, spine: int, aperture_sum: ApertureSum) -> float:
        """Return the fraction of the weighted intensity that lies in pixels at the detector's saturation level."""
        if self._slab.saturated is None:
            return 0.0
        weights = aperture_sum.weights
        intensity = weights.values * weights.crop_patch(self.total_photometry.profiles[spine])
        is_clipped = weights.crop_image(self._slab.saturated) & (intensity > 0.1 * intensity.max())
        return float(intensity[is_clipped].sum() / (intensity.sum() + 1e-30))

    def _is_shaft_saturated(self, spine: int) -> bool:
        """Return whether more than two grid pixels of the shaft beside the spine are saturated."""
        slab = self._slab
        if slab.saturated is None:
            return False
        profile = self.total_photometry.profiles[spine]
        return bool(
            np.count_nonzero(profile.crop_image(slab.saturated) & (profile.crop_image(slab.shafts.clearance) < 0)) > 2
        )


def _estimate_intensity_error(segmentation: Segmentation, aperture_sum: ApertureSum, total_intensity: float) -> float:
    """Return σ of `total_intensity`: the noise of the weighted sum and the segmentation's error, in quadrature."""
    dice_error = (segmentation.diagnostics and segmentation.diagnostics.expected_dice_error) or 0.0
    relative_error = math.hypot(PARAMETERS.min_volume_error, PARAMETERS.volume_error_per_dice_error * dice_error)
    return math.hypot(
        aperture_sum.standard_error / (aperture_sum.profile_fraction + 1e-30), relative_error * total_intensity
    )
