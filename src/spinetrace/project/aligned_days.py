"""Maps every frame onto the series' template, for visual comparison. No measurement depends on this module."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial import KDTree

from spinetrace.core.detection.point_set_registration import AXIS_WEIGHTS, interpolate_displacements
from spinetrace.core.errors import InputError
from spinetrace.core.frames.series_model import SeriesModel
from spinetrace.core.frames.template import Template
from spinetrace.core.image.grid import GRID_PITCH_UM, MICRON
from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import Seed, Segmentation
from spinetrace.core.measure.dendritic_segments import DendriticSegment
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.registration.warping import NODE_SPACING, Warp, compute_node_positions


class Parameters(NamedTuple):
    """Constants of the alignment for display."""

    denoising_sigma_grid: float = 0.07 * MICRON  # limits noise in a maximum projection; below any microscope's PSF
    z_offset_radius_grid: float = 5.0 * MICRON  # shafts within about this distance determine the local z offset
    depth_stride_grid: int = 10  # between the shaft depths that are sampled along a centre line
    head_sigma_um: float = 0.3  # standard deviation of a head about its median position
    view_margin_grid: float = 3.5 * MICRON  # around a dendritic segment, so that its spines are included
    iteration_count: int = 4  # of the robust fit to the heads


PARAMETERS = Parameters()


class _DayAlignment(NamedTuple):
    """The mapping from the template to one frame."""

    warp: Warp
    is_aligned: bool
    z_offsets: Array
    """In slices relative to the first frame, at each node of the warp."""

    def get_z_offsets(self, positions_grid: Array) -> Array:
        """Return (...,) z offsets in slices at the template positions `positions_grid`, (..., 2)."""
        node_indices = np.clip(positions_grid // NODE_SPACING, 0, np.subtract(self.z_offsets.shape, 1)).astype(int)
        return np.asarray(self.z_offsets[node_indices[..., 0], node_indices[..., 1]])


class Projection(NamedTuple):
    """The maximum projection of a range of slices of one frame.

    Attributes
    ----------
    intensity : Array
        (height, width) float32, on the template's grid. NaN outside the frame's field of view.
    slice_indices : Array
        (height, width) int16, on the frame's grid: the slice of the maximum at each pixel.
    """

    intensity: Array
    slice_indices: Array


class AlignedDays:
    """Converts between each frame and the template.

    Template positions are (y, x) in pixels of the template's grid, and template depths are in the slices of the first
    frame. The first query analyses every frame. After it, only `compute_projection` is slow.

    Parameters
    ----------
    series_model : SeriesModel
        The registered series.
    heads : Mapping[tuple[int, int], Seed or Segmentation]
        Head positions by (spine, frame). They fix the shift along a smooth shaft, which the image leaves ambiguous.
    """

    def __init__(self, series_model: SeriesModel, heads: Mapping[tuple[int, int], Seed | Segmentation]) -> None:
        self.series_model = series_model
        self.series = series_model.series
        self.heads = heads

    @property
    def shape(self) -> tuple[int, ...]:
        """The height and width of the template's grid."""
        return self._template.plane.signal.shape

    @cached_property
    def centre_line_points(self) -> Array:
        """(n, 2) float: the template positions of the points of all centre lines."""
        return np.vstack([np.empty((0, 2)), *(tube.line for tube in self._template.shafts.tubes)])

    def is_aligned(self, frame: int) -> bool:
        """Return whether `frame` is registered to the first template."""
        return self._days[frame].is_aligned

    def compute_z_offset(self, frame: int, position_grid: Array) -> float:
        """Return the local axial shift of a frame.

        Parameters
        ----------
        frame : int
            The frame index.
        position_grid : Array
            (2,) float: a template position.

        Returns
        -------
        float
            In slices, relative to the first frame.
        """
        return float(self._days[frame].get_z_offsets(position_grid))

    def map_to_template(self, frame: int, points: Sequence[Seed | Segmentation]) -> Array:
        """Map points from a frame to the template.

        Parameters
        ----------
        frame : int
            The frame index.
        points : Sequence[Seed or Segmentation]
            Positions in that frame. One without a depth gets the middle slice.

        Returns
        -------
        Array
            (n, 3) float: the template depth, y and x of each point.
        """
        return self._map_points(self._days[frame], points)

    def transfer_seed(self, seed: Seed, frame: int) -> Seed:
        """Map a seed to the same position in the tissue in another frame.

        Parameters
        ----------
        seed : Seed
            A position in any frame.
        frame : int
            The index of the target frame.

        Returns
        -------
        Seed
            It has a depth only if `seed` has one.
        """
        (template_position,) = self.map_to_template(seed.frame, [seed])
        y, x = self.series.grid.to_pixels(self._days[frame].warp(template_position[1:])).tolist()
        z_slices = None
        if seed.position.has_depth:
            z_slices = float(template_position[0] + self.compute_z_offset(frame, template_position[1:]))
        return Seed(frame, Position.from_yx(y, x, z_slices))

    def compute_view_bounds(
        self, stretches: Sequence[DendriticSegment]
    ) -> tuple[Array, Array, tuple[float, float] | None]:
        """Return the region of the template that contains dendritic segments and their spines.

        Parameters
        ----------
        stretches : Sequence[DendriticSegment]
            The segments. An empty sequence selects the whole field.

        Returns
        -------
        tuple[Array, Array, tuple[float, float] or None]
            The centre and the extent, each (2,) in grid pixels, and the range of template depths, or None for all.
        """
        if not stretches:
            return (np.array(self.shape) - 1) / 2, np.array(self.shape, float), None
        line_grid = np.vstack([segment.centre_line_grid for segment in stretches])
        margin_slices = PARAMETERS.view_margin_grid * GRID_PITCH_UM / self.series.z_step
        depths = np.concatenate(
            [
                segment.z_slices - self._days[segment.frame].get_z_offsets(segment.centre_line_grid)
                for segment in stretches
            ]
        )
        centre_grid = (line_grid.min(0) + line_grid.max(0)) / 2
        extent_grid = np.ptp(line_grid, axis=0) + 2 * PARAMETERS.view_margin_grid
        return centre_grid, extent_grid, (depths.min() - margin_slices, depths.max() + margin_slices)

    def select_slices(self, frame: int, position_grid: Array, depths: tuple[float, float] | None) -> range:
        """Return the slices of a frame that lie in a range of template depths.

        Parameters
        ----------
        frame : int
            The frame index.
        position_grid : Array
            (2,) float: the template position at which the z offset is evaluated.
        depths : tuple[float, float] or None
            The minimum and maximum template depth. None selects all slices.

        Returns
        -------
        range
            Slice indices, clipped to the stack.
        """
        if depths is None:
            return range(self.series.slice_count)
        frame_depths = np.add(depths, self.compute_z_offset(frame, position_grid))
        first_slice, last_slice = np.round(frame_depths).astype(int).tolist()
        return range(max(first_slice, 0), min(last_slice + 1, self.series.slice_count))

    def compute_projection(self, frame: int, slices: range) -> Projection:
        """Denoise slices, take their maximum, and resample it on the template.

        Parameters
        ----------
        frame : int
            The frame index.
        slices : range
            The indices of the slices to read.

        Returns
        -------
        Projection
            All NaN if `slices` is empty.
        """
        series = self.series
        max_projection = np.full_like(series.grid.bin_image(np.zeros(series.plane_shape, np.float32)), np.nan)
        slice_indices = np.zeros(max_projection.shape, np.int16)
        for z in slices:
            plane = self._read_denoised_plane(frame, z)
            slice_indices[np.isfinite(plane) & ~(plane <= max_projection)] = z
            np.fmax(max_projection, plane, out=max_projection)
        return Projection(self._days[frame].warp.resample_image(max_projection, 1, self.shape), slice_indices)

    def compute_crops(self, frame: int, centres_grid: Array, radius_grid: int, margin_um: float) -> list[Projection]:
        """Project a thin slab around each of several positions. Each slice is read once.

        Parameters
        ----------
        frame : int
            The frame index.
        centres_grid : Array
            (n, 3) float: the template depth, y and x of each crop's centre.
        radius_grid : int
            A crop has ``2 * radius_grid + 1`` pixels a side.
        margin_um : float
            The depth that is projected above and below a centre.

        Returns
        -------
        list[Projection]
            Both arrays of each are on the crop's pixels.
        """
        offsets_grid = np.moveaxis(np.mgrid[-radius_grid : radius_grid + 1, -radius_grid : radius_grid + 1], 0, -1)
        shape = offsets_grid.shape[:2]
        margin_slices = margin_um / self.series.z_step
        slabs = [
            self.select_slices(frame, centre[1:], (centre[0] - margin_slices, centre[0] + margin_slices))
            for centre in centres_grid
        ]
        xy_maps = [
            self._days[frame].warp(centre[1:] + offsets_grid)[..., ::-1].astype(np.float32) for centre in centres_grid
        ]
        crops = [Projection(np.full(shape, np.nan, np.float32), np.zeros(shape, np.int16)) for _ in slabs]
        for z in sorted(set().union(*slabs)):
            plane = self._read_denoised_plane(frame, z)
            for slab, xy_map, crop in zip(slabs, xy_maps, crops, strict=True):
                if z in slab:
                    values = cv2.remap(plane, xy_map[..., 0], xy_map[..., 1], cv2.INTER_LINEAR, borderValue=np.nan)
                    crop.slice_indices[np.isfinite(values) & ~(values <= crop.intensity)] = z
                    np.fmax(crop.intensity, values, out=crop.intensity)
        return crops

    def map_to_frame(self, frame: int, position_grid: Array, z_slices: float) -> Seed:
        """Map a template position to a frame.

        Parameters
        ----------
        frame : int
            The frame index.
        position_grid : Array
            (2,) float: the template position.
        z_slices : float
            The depth in that frame.
        """
        y, x = self.series.grid.to_pixels(self._days[frame].warp(position_grid)).round(2).tolist()
        return Seed(frame, self.series.make_position(y, x, z_slices))

    def create_seed_at(self, frame: int, position_grid: Array, projection: Projection) -> Seed:
        """Convert a click on a projection to a seed.

        Parameters
        ----------
        frame : int
            The frame index.
        position_grid : Array
            (2,) float: the template position of the click.
        projection : Projection
            The projection of `frame` that was clicked.

        Returns
        -------
        Seed
            In the frame's pixels, in the slice of maximum intensity.
        """
        frame_position_grid = self._days[frame].warp(position_grid)
        pixel_index = np.clip(
            frame_position_grid.round().astype(int), 0, np.subtract(projection.slice_indices.shape, 1)
        )
        return self.map_to_frame(frame, position_grid, float(projection.slice_indices[*pixel_index]))

    def _read_denoised_plane(self, frame: int, z: int) -> Array:
        """Return one slice on the frame's grid, (height, width) float32."""
        plane = self.series.grid.bin_image(self.series.read_plane(frame, z).astype(np.float32))
        return cv2.GaussianBlur(plane, (0, 0), PARAMETERS.denoising_sigma_grid)

    @cached_property
    def _template(self) -> Template:
        """The first template, to which all frames are mapped."""
        self.series.require_signal()
        if not self.series_model.templates:
            raise InputError("The image shows no structure to align its frames by. Check the file and the channel.")
        return self.series_model.templates[0]

    @cached_property
    def _days(self) -> list[_DayAlignment]:
        """The mapping to each frame."""
        template = self._template
        days = []
        reference_depths = self._get_shaft_depths(0)
        for frame in range(len(self.series)):
            alignment = self.series_model.get_alignment(frame)
            z_offsets = self._estimate_z_offsets(reference_depths, frame)
            days.append(_DayAlignment(alignment.warp, alignment.template is template, z_offsets))
        return self._refine_with_heads(days)

    def _map_points(self, day: _DayAlignment, points: Sequence[Seed | Segmentation]) -> Array:
        """Return (n, 3): the template depth, y and x of `points`, which are in the frame of `day`."""
        positions_px = np.reshape([point.position.yx_px for point in points], (-1, 2))
        positions_grid = day.warp.apply_inverse(self.series.grid.to_grid(positions_px))
        frame_depths = np.array([point.position.optional_z_slices for point in points], float)
        depths = frame_depths - day.get_z_offsets(positions_grid)
        return np.column_stack([np.nan_to_num(depths, nan=self.series.slice_count // 2), positions_grid])

    def _get_shaft_depths(self, frame: int) -> Array:
        """Return (2, n): the depth in slices of each centre-line point in `frame`, and its weight."""
        if not (
            self.series.is_stack
            and len(self.centre_line_points)
            and self.series_model.get_alignment(frame).template is self._template
        ):
            return np.zeros((2, len(self.centre_line_points)))
        registered_frame = self.series_model.get_frame(frame)
        tubes = registered_frame.full_decomposition.shafts.tubes
        weights = [tube.observed_fraction * np.maximum(tube.brightness, 0.0) for tube in tubes]
        return np.array([np.concatenate(registered_frame.shaft_depths[: len(tubes)]), np.concatenate(weights)], float)

    def _estimate_z_offsets(self, reference_depths: Array, frame: int) -> Array:
        """Return the z offset of `frame` at each node: a weighted median of nearby shafts, since a field can tilt."""
        frame_depths = self._get_shaft_depths(frame)
        nodes = compute_node_positions(self.shape)
        joint_weights = reference_depths[1] * frame_depths[1]
        sample_indices = np.flatnonzero(joint_weights)[:: PARAMETERS.depth_stride_grid]
        if not len(sample_indices):
            return np.zeros(nodes.shape[:2])
        positions_grid = self.centre_line_points[sample_indices]
        z_offsets = (frame_depths[0] - reference_depths[0])[sample_indices]
        weights = joint_weights[sample_indices]
        medians = []
        for position_grid in positions_grid:
            distances_grid = np.hypot(*(positions_grid - position_grid).T)
            local_weights = weights / (1 + (distances_grid / PARAMETERS.z_offset_radius_grid) ** 4)
            medians.append(np.quantile(z_offsets, 0.5, weights=local_weights, method="inverted_cdf"))
        nearest_indices = KDTree(positions_grid).query(nodes)[1]
        return np.asarray(np.array(medians)[nearest_indices])

    def _refine_with_heads(self, days: list[_DayAlignment]) -> list[_DayAlignment]:
        """Add to each frame the deformation that moves its heads to their median positions."""
        voxel_size_um = np.array([self.series.z_step, GRID_PITCH_UM, GRID_PITCH_UM])
        rows_by_spine = {spine: row for row, spine in enumerate({spine for spine, _ in self.heads})}
        positions_um = np.full((len(rows_by_spine), len(days), 3), np.nan)
        for frame, day in enumerate(days):
            heads_by_row = {
                row: head
                for spine, row in rows_by_spine.items()
                if (head := self.heads.get((spine, frame))) and day.is_aligned
            }
            positions_um[list(heads_by_row), frame] = self._map_points(day, list(heads_by_row.values())) * voxel_size_um
        observation_counts = np.isfinite(positions_um[..., 0]).sum(1)
        positions_um = positions_um[observation_counts > 1]
        if not len(positions_um):
            return days

        median_positions_um, displacements_um = _fit_head_displacements(positions_um)
        nodes_um = compute_node_positions(self.shape) * GRID_PITCH_UM
        nearest_rows = KDTree(median_positions_um[:, 1:]).query(nodes_um, [1, 2, 3, 4])[1]
        nearest_rows = nearest_rows.clip(max=len(median_positions_um) - 1)
        first_z_offsets = displacements_um[nearest_rows, 0, 0].mean(2) / voxel_size_um[0]
        refined_days = []
        for frame, day in enumerate(days):
            node_displacements = displacements_um[nearest_rows, frame].mean(2) / voxel_size_um
            deformation = np.array([cv2.blur(node_displacements[..., axis], (3, 3)) for axis in (1, 2)], np.float32)
            z_offsets = day.z_offsets + node_displacements[..., 0] - first_z_offsets
            warp = Warp(np.eye(2, 3), deformation).compose_with(day.warp, self.shape)
            refined_days.append(_DayAlignment(warp, day.is_aligned, z_offsets))
        return refined_days


def _fit_head_displacements(positions_um: Array) -> tuple[Array, Array]:
    """Fit a smooth displacement per frame to `positions_um`, (spines, frames, 3), which is NaN where unobserved.

    Return the median position of each head, (spines, 3), and its displacements, (spines, frames, 3), both in µm.
    """
    sigma_um = PARAMETERS.head_sigma_um
    displacements_um = np.zeros_like(positions_um)
    weights = np.ones(positions_um.shape[:2])
    for _ in range(PARAMETERS.iteration_count):
        medians_um = np.nanmedian(positions_um - displacements_um, axis=1)
        for frame, is_observed in enumerate(np.isfinite(positions_um[..., 0]).T):
            offsets_um = (positions_um[:, frame] - medians_um)[is_observed]
            displacements_um[:, frame] = interpolate_displacements(
                medians_um[is_observed], offsets_um, weights[is_observed, frame], sigma_um, medians_um
            )
        # Student's t weights, so that a misidentified head does not deform the frame.
        residuals = (positions_um - displacements_um - medians_um[:, None]) * AXIS_WEIGHTS / sigma_um
        weights = 1 / (1 + (residuals**2).sum(2) / 4)
    return medians_um, displacements_um
