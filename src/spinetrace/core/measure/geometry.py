"""The base, the widths and the lengths of one spine in one frame."""

import math
from typing import NamedTuple, cast

import numpy as np

from spinetrace.core.dendrite.cylinder import estimate_cylinder_radius
from spinetrace.core.dendrite.shaft import compute_shaft_direction
from spinetrace.core.frames.dendrites import AttachmentPoint
from spinetrace.core.frames.registered_frame import RegisteredFrame
from spinetrace.core.frames.slab_decomposition import SlabDecomposition
from spinetrace.core.image.grid import GRID_PITCH_UM, MICRON
from spinetrace.core.image.segmentation import Segmentation
from spinetrace.core.measure.morphology import measure_lengths
from spinetrace.core.numerics.compiled import Array, jit
from spinetrace.core.numerics.imaging import contains_point, find_signed_max, sample_bilinear
from spinetrace.core.numerics.patch import Patch

_FWHM_PER_SIGMA = 2.355


class Parameters(NamedTuple):
    """The conditions under which a neck has a measurable width."""

    min_neck_width: float = 1.3  # times the PSF's FWHM: a neck that looks narrower is not resolved
    min_neck_snr: float = 5.0  # the neck's intensity, in σ of a pixel's noise


PARAMETERS = Parameters()


class SpineGeometry(NamedTuple):
    """Positions and lengths on the working grid.

    Attributes
    ----------
    base_grid : (2,) float
        (y, x) where the spine's fluorescence meets a shaft.
    base_z_slices : float
        Depth of the base. 0 for a single plane.
    is_at_edge : bool
        Whether part of the spine lies outside the field of view or on missing pixels.
    head_width_grid, length_grid, neck_length_grid : float
        In the image plane.
    neck_width_grid, protrusion_grid, head_distance_grid : float or None
        None without a parent shaft. See `SpineMeasurement` for the further conditions.
    """

    base_grid: Array
    base_z_slices: float
    is_at_edge: bool
    head_width_grid: float
    length_grid: float
    neck_length_grid: float
    neck_width_grid: float | None = None
    protrusion_grid: float | None = None
    head_distance_grid: float | None = None


def measure_geometry(
    registered_frame: RegisteredFrame,
    slab: SlabDecomposition,
    segmentation: Segmentation,
    profile: Patch,
    head_grid: Array,
    parent: AttachmentPoint | None,
    psf_sigma_grid: float,
) -> SpineGeometry:
    """Locate the base of a spine, and measure its lengths along and across the axis from base to head.

    Parameters
    ----------
    registered_frame : RegisteredFrame
        The registered frame.
    slab : SlabDecomposition
        Its slab that contains the head.
    segmentation : Segmentation
        The spine's segmentation, which must have a mask.
    profile : Patch
        The spine's normalized fluorescence on the working grid.
    head_grid : (2,) float
        (y, x) of the centre of the head.
    parent : AttachmentPoint or None
        Where the spine attaches to its shaft.
    psf_sigma_grid : float
        Standard deviation of the point spread function, or NaN if it is unknown.
    """
    assert segmentation.mask
    grid = registered_frame.binned.series.grid
    base_y, base_x, axis_y, axis_x, is_at_edge = _locate_base(
        profile.values, profile.top, profile.left, head_grid, slab.shafts.clearance, slab.observed
    )
    length_um, neck_length_um = measure_lengths(segmentation.mask.values, axis_y, axis_x, grid.pixel_sizes)
    geometry = SpineGeometry(
        base_grid=np.array([base_y, base_x]),
        base_z_slices=segmentation.position.z_slices,
        is_at_edge=is_at_edge,
        head_width_grid=_measure_full_width(slab.residual_image, head_grid, axis_y, axis_x),
        length_grid=length_um * MICRON,
        neck_length_grid=neck_length_um * MICRON,
    )
    if parent is None:
        return geometry
    geometry = geometry._replace(
        protrusion_grid=_measure_protrusion(registered_frame, segmentation.mask, head_grid, parent),
        neck_width_grid=_measure_neck_width(slab, geometry, head_grid, (axis_y, axis_x), psf_sigma_grid),
    )
    if segmentation.depth is None:
        return geometry
    head_distance_grid, base_z_slices = _measure_head_distance(
        registered_frame, head_grid, segmentation.depth.head_z_slices, geometry.base_grid, parent, psf_sigma_grid
    )
    return geometry._replace(head_distance_grid=head_distance_grid, base_z_slices=base_z_slices)


def _measure_protrusion(
    registered_frame: RegisteredFrame, mask: Patch, head_grid: Array, parent: AttachmentPoint
) -> float:
    """Return how far the mask extends beyond the edge of the parent shaft, in grid pixels."""
    grid = registered_frame.binned.series.grid
    centre_line = registered_frame.full_decomposition.shafts.tubes[parent.tube_index].line[parent.reference_slice]
    point_index, tip_distance = _locate_tip(centre_line, head_grid, mask.values, mask.top, mask.left, grid.axis_zooms)
    relative_width = parent.shaft.width[parent.reference_slice.start + point_index]
    edge_distance = registered_frame.alignment.template.edge_radii[parent.tube_index] * relative_width
    return cast(float, max(tip_distance + grid.zoom / 2 - edge_distance, 0.0))


def _measure_head_distance(
    registered_frame: RegisteredFrame,
    head_grid: Array,
    head_z_slices: float,
    base_grid: Array,
    parent: AttachmentPoint,
    psf_sigma_grid: float,
) -> tuple[float, float]:
    """Return the 3D distance from the shaft's surface to the head in grid pixels, and the base's depth in slices."""
    centre_line = registered_frame.full_decomposition.shafts.tubes[parent.tube_index].line
    squared_distances = ((centre_line[parent.reference_slice] - base_grid) ** 2).sum(1)
    point_index = parent.reference_slice.start + int(squared_distances.argmin())
    shaft_radius = parent.template.get_shaft_radius(parent.tube_index, psf_sigma_grid) * parent.shaft.width[point_index]
    z_offset_slices = registered_frame.shaft_depths[parent.tube_index][point_index] - head_z_slices
    axis_distance = math.hypot(
        *(centre_line[point_index] - head_grid), z_offset_slices * registered_frame.z_step / GRID_PITCH_UM
    )
    head_distance = max(axis_distance - shaft_radius, 0.0)
    return head_distance, head_z_slices + z_offset_slices * head_distance / (axis_distance + 1e-9)


def _measure_neck_width(
    slab: SlabDecomposition,
    geometry: SpineGeometry,
    head_grid: Array,
    axis: tuple[float, float],
    psf_sigma_grid: float,
) -> float | None:
    """Return the neck's diameter in grid pixels, or None unless the neck is both longer and wider than the PSF."""
    if not geometry.neck_length_grid > 2 * _FWHM_PER_SIGMA * psf_sigma_grid:
        return None
    neck_centre = head_grid - geometry.length_grid / 2 * np.array(axis)  # half the head plus half the neck
    apparent_width = _measure_full_width(slab.residual_image, neck_centre, *axis)
    is_above_noise = sample_bilinear(slab.residual_image, *neck_centre) > PARAMETERS.min_neck_snr * math.sqrt(
        slab.noise.dark_variance
    )
    min_width = PARAMETERS.min_neck_width * _FWHM_PER_SIGMA * psf_sigma_grid
    if not (is_above_noise and min_width < apparent_width < geometry.head_width_grid):
        return None
    return 2 * estimate_cylinder_radius(apparent_width / 2, psf_sigma_grid)


@jit
def _locate_base(
    profile: Array, top: int, left: int, head_grid: Array, clearance: Array, observed: Array
) -> tuple[float, float, float, float, bool]:
    """Return the y and x where `profile` meets a shaft, the unit vector from there to the head, and `is_at_edge`."""
    peak = find_signed_max(profile, 1.0)
    is_at_edge = False
    weight_sum = 1e-300
    sum_y, sum_x = 1e-300 * head_grid[0], 1e-300 * head_grid[1]
    for y in range(top, top + profile.shape[0]):
        for x in range(left, left + profile.shape[1]):
            intensity = profile[y - top, x - left]
            if not contains_point(observed, float(y), float(x)):
                is_at_edge |= intensity > 0.1 * peak
                continue
            is_at_edge |= intensity > 0.1 * peak and observed[y, x] == 0
            if intensity >= 0.05 * peak:
                weight = math.exp(-min(max(clearance[y, x], 0.0), 60.0) / 1.5)
                weight_sum += weight
                sum_y += weight * y
                sum_x += weight * x
    # A short spine's base is too close to its head to define a direction, so the shaft's normal is added.
    inward_y, inward_x = compute_shaft_direction(clearance, head_grid[0], head_grid[1])
    axis_y, axis_x = (
        head_grid[0] - sum_y / weight_sum - 3 * inward_y + 1e-9,
        head_grid[1] - sum_x / weight_sum - 3 * inward_x,
    )
    return (
        sum_y / weight_sum,
        sum_x / weight_sum,
        axis_y / math.hypot(axis_y, axis_x),
        axis_x / math.hypot(axis_y, axis_x),
        is_at_edge,
    )


@jit
def _locate_tip(line: Array, head_grid: Array, mask: Array, top: int, left: int, zooms: Array) -> tuple[int, float]:
    """Return the index of the point of `line` nearest to the head, and the mask's extent from it towards the head."""
    point_index = 0
    min_distance = 1e30
    max_dot_product = 0.0
    for k in range(len(line)):
        distance = math.hypot(head_grid[0] - line[k, 0], head_grid[1] - line[k, 1])
        if distance < min_distance:
            point_index = k
            min_distance = distance
    origin_y, origin_x = line[point_index, 0], line[point_index, 1]
    for row in range(mask.shape[0]):
        for column in range(mask.shape[1]):
            if mask[row, column]:
                y, x = (top + row + 0.5) * zooms[0] - 0.5, (left + column + 0.5) * zooms[1] - 0.5
                max_dot_product = max(
                    max_dot_product,
                    (y - origin_y) * (head_grid[0] - origin_y) + (x - origin_x) * (head_grid[1] - origin_x),
                )
    return point_index, max_dot_product / (min_distance + 1e-9)


@jit
def _measure_full_width(residual_image: Array, centre_grid: Array, axis_y: float, axis_x: float) -> float:
    """Return the FWHM in grid pixels, perpendicular to the axis. NaN if half maximum is not reached within 1.5 µm."""
    radius = int(1.5 * MICRON)
    profile = np.zeros(2 * radius + 1)
    for k in range(len(profile)):
        for axial_offset in (-1.0, 0.0, 1.0):
            profile[k] += sample_bilinear(
                residual_image,
                centre_grid[0] + (k - radius) * axis_x + axial_offset * axis_y,
                centre_grid[1] - (k - radius) * axis_y + axial_offset * axis_x,
            )
    half_maximum = (profile[radius - 1] + profile[radius] + profile[radius + 1]) / 6
    width = 0.0
    for direction in (-1, 1):
        k = radius
        while 0 < k < 2 * radius and profile[k + direction] > half_maximum:
            k += direction
        if not 0 < k < 2 * radius or profile[k] <= half_maximum or half_maximum <= 0:
            return math.nan
        width += abs(k - radius) + (profile[k] - half_maximum) / (profile[k] - profile[k + direction])
    return width
