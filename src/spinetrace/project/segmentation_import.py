"""Creates seeds and anchors from another tool's output: a label image, a probability map or drawn regions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from skimage.feature import peak_local_max
from skimage.measure import label, regionprops
from skimage.segmentation import watershed

from spinetrace.core.errors import InputError
from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import Seed, Segmentation, SliceExtent
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.project.change_builders import compute_depth_range
from spinetrace.project.label_masks import convert_source_labels
from spinetrace.project.project import MAX_SPINE_NUMBER
from spinetrace.project.validation import MAX_SPINE_COUNT, check_mask_size, check_seed

_MIN_AREA_UM2 = 0.05  # smaller regions are noise
_MAX_LENGTH_UM = 5.0  # longer regions are shafts
_MIN_HEAD_DISTANCE_UM = 0.6  # between two peaks of the distance transform
_MIN_OVERLAP_FRACTION = 0.4  # of the smaller area: sections of one head overlap more, and those of touching heads less


@dataclass(frozen=True, eq=False)
class DrawnRegion:
    """A region that was drawn in one plane.

    Attributes
    ----------
    spine : int
        The spine number, or 0 if it has none.
    frame : int
        The frame index.
    z : int or None
        The slice index, or None if it has none.
    mask : Patch
        A boolean crop, in pixels.
    """

    spine: int
    frame: int
    z: int | None
    mask: Patch


def extract_map_seeds(values: Array, frame: int, series: Series) -> dict[int, Seed]:
    """Create a seed with an initial mask for each spine-sized component of a label image or probability map.

    Parameters
    ----------
    values : Array
        YX, or ZYX for a z-stack.
    frame : int
        The frame that `values` belongs to.
    series : Series
        Provides the shape and the pixel size.

    Returns
    -------
    dict[int, Seed]
        By spine number. Labels keep their numbers if each has one component.

    Raises
    ------
    InputError
        If the shape differs from that of a frame, or there are no components or too many.
    """
    if values.shape not in {series.source_shape[1:], series.plane_shape}:
        raise InputError(
            f"The start has shape {values.shape}, and a frame {series.source_shape[1:]}. They must be the same."
        )
    values = convert_source_labels(np.nan_to_num(values), frame, series)
    components = (
        _segment_heads(values, series) if _is_probability(values) else _find_components(values.astype(np.int64))
    )
    pixel_size = series.grid.pixel_size
    numbered_seeds = []
    for value, box, crop in components:
        mask = Patch(box[-2].start, box[-1].start, crop.max(0) if crop.ndim == 3 else crop)
        z = box[0].start + float(ndimage.center_of_mass(crop)[0]) if crop.ndim == 3 else None
        area_um2 = mask.values.sum() * pixel_size**2
        length_um = max(mask.values.shape) * pixel_size
        if area_um2 > _MIN_AREA_UM2 and (not series.has_physical_grid or length_um < _MAX_LENGTH_UM):
            numbered_seeds.append((value, create_mask_seed(mask, frame, z)))
    return assign_spine_numbers(numbered_seeds, series)


def merge_drawn_regions(regions: Sequence[DrawnRegion], series: Series) -> list[tuple[int, int, Segmentation]]:
    """Merge the regions of a frame that have the same number, or that overlap in consecutive slices.

    Parameters
    ----------
    regions : Sequence[DrawnRegion]
        In any frames and slices.
    series : Series
        Provides the z step and the slice count.

    Returns
    -------
    list[tuple[int, int, Segmentation]]
        The spine number (0 for none), the frame and the segmentation of each group, in the order of `regions`.
    """
    groups_by_frame: dict[int, list[list[DrawnRegion]]] = {}
    for region in sorted(regions, key=lambda member: member.z or 0):
        groups = groups_by_frame.setdefault(region.frame, [])
        best_group = max(groups, key=lambda group: _compute_group_similarity(group, region), default=None)
        if best_group and _compute_group_similarity(best_group, region) >= _MIN_OVERLAP_FRACTION:
            best_group.append(region)
        else:
            groups.append([region])
    input_indices = {region: index for index, region in enumerate(regions)}
    groups = sorted(
        (group for frame_groups in groups_by_frame.values() for group in frame_groups),
        key=lambda group: input_indices[group[0]],
    )
    return [(max(member.spine for member in group), group[0].frame, _stack_regions(group, series)) for group in groups]


def build_region_anchors(regions: Sequence[DrawnRegion], series: Series) -> dict[tuple[int, int], Segmentation]:
    """Convert drawn regions to fixed segmentations.

    Parameters
    ----------
    regions : Sequence[DrawnRegion]
        One with no number joins the spine that it overlaps in the nearest frame, or else starts a new spine.
    series : Series
        The series that they were drawn on.

    Returns
    -------
    dict[tuple[int, int], Segmentation]
        By (spine, frame).

    Raises
    ------
    InputError
        If a region is too large or outside the series.
    """
    tracks: dict[int, dict[int, Segmentation]] = {}
    # Numbered regions come first, so that the others can join their tracks.
    merged_regions = sorted(merge_drawn_regions(regions, series), key=lambda item: (not item[0], item[1]))
    for spine, frame, segmentation in merged_regions:
        assert segmentation.mask
        if not spine:
            overlap_fractions = {max(tracks, default=0) + 1: _MIN_OVERLAP_FRACTION}
            for number, track in tracks.items():
                nearest_segmentation = track[min(track, key=lambda track_frame: abs(track_frame - frame))]
                if (
                    frame not in track
                    and nearest_segmentation.mask
                    and nearest_segmentation.has_common_slice(segmentation)
                ):
                    overlap_fractions[number] = _compute_overlap_fraction(nearest_segmentation.mask, segmentation.mask)
            spine = max(overlap_fractions, key=overlap_fractions.__getitem__)
        check_mask_size(spine, segmentation.mask, series)
        check_seed(spine, Seed(frame, segmentation.position), series)
        tracks.setdefault(spine, {})[frame] = segmentation
    return {(spine, frame): segmentation for spine, track in tracks.items() for frame, segmentation in track.items()}


def _compute_group_similarity(group: list[DrawnRegion], region: DrawnRegion) -> float:
    """Return 2 for equal spine numbers and 0 for different ones, or else the overlap with the previous slice."""
    spine = max(member.spine for member in group)
    last_region = group[-1]
    if spine and region.spine:
        return 2.0 * (spine == region.spine)
    return (
        _compute_overlap_fraction(last_region.mask, region.mask)
        if last_region.z is not None and last_region.z + 1 == region.z
        else 0
    )


def _compute_overlap_fraction(first_mask: Patch, second_mask: Patch) -> float:
    """Return the area of the intersection, as a fraction of the smaller mask."""
    if not first_mask.overlaps_box(second_mask):
        return 0
    return float(
        (first_mask.values & first_mask.crop_patch(second_mask)).sum()
        / min(first_mask.values.sum(), second_mask.values.sum())
    )


def _stack_regions(group: list[DrawnRegion], series: Series) -> Segmentation:
    """Combine the regions of one spine into a segmentation, with voxels if they span several slices."""
    box = Patch.from_bounding_box([member.mask for member in group])
    slice_indices = [member.z or 0 for member in group]
    first_slice = min(slice_indices)
    last_slice = max(slice_indices)
    voxels = np.zeros((last_slice - first_slice + 1, *box.values.shape), bool)
    for slice_index, member in zip(slice_indices, group, strict=True):
        voxels[slice_index - first_slice] |= box.crop_patch(member.mask)
    depth = None
    if all(member.z is not None for member in group):
        centre_z_slices = first_slice + float(ndimage.center_of_mass(voxels)[0])
        depth = (
            compute_depth_range(first_slice, series)
            if first_slice == last_slice
            else SliceExtent(centre_z_slices, first_slice, last_slice, voxels)
        )
    return Segmentation.from_drawn_mask(Patch(box.top, box.left, voxels.any(0)), depth)


def create_mask_seed(mask: Patch, frame: int, z: float | None = None) -> Seed:
    """Create a seed on the head of a mask.

    Parameters
    ----------
    mask : Patch
        A boolean crop in pixels, which becomes the initial mask.
    frame : int
        The frame index.
    z : float or None
        The depth in slices, if known.

    Returns
    -------
    Seed
        It is not validated.
    """
    segmentation = Segmentation.from_drawn_mask(mask)
    return Seed(frame, Position.from_yx(segmentation.y_px, segmentation.x_px, z), mask)


def assign_spine_numbers(numbered_seeds: list[tuple[int, Seed]], series: Series) -> dict[int, Seed]:
    """Give each imported seed a unique spine number.

    Parameters
    ----------
    numbered_seeds : list[tuple[int, Seed]]
        Each seed with its number in the source. If any number is repeated or out of range, all are renumbered from 1.
    series : Series
        The series that the seeds must lie in.

    Returns
    -------
    dict[int, Seed]
        By spine number.

    Raises
    ------
    InputError
        If there are no seeds or too many, or one is outside the series.
    """
    if not 0 < len(numbered_seeds) <= MAX_SPINE_COUNT:
        raise InputError(
            f"The start holds {len(numbered_seeds)} outlines of the size of a spine; it needs 1 to {MAX_SPINE_COUNT}. "
            "Check the file and the pixel size."
        )
    numbers = [number for number, _ in numbered_seeds]
    if len(set(numbers)) < len(numbers) or not 0 < min(numbers) <= max(numbers) <= MAX_SPINE_NUMBER:
        numbers = list(range(1, len(numbered_seeds) + 1))
    seeds = {number: seed for number, (_, seed) in zip(numbers, numbered_seeds, strict=True)}
    for number, seed in seeds.items():
        check_seed(number, seed, series)
    return seeds


def _is_probability(values: Array) -> bool:
    """Return whether `values` is a probability map: unlike labels, its adjacent foreground pixels often differ."""
    if values.dtype.kind == "f" and (values % 1).any():
        return True
    is_foreground_pair = (values[..., 1:] > 0) & (values[..., :-1] > 0)
    return bool(is_foreground_pair.any() and (values[..., 1:] != values[..., :-1])[is_foreground_pair].mean() > 0.3)


def _segment_heads(values: Array, series: Series) -> list[tuple[int, tuple[slice, ...], Array]]:
    """Threshold a probability map at half of full scale, and separate touching heads by watershed."""
    full_scale = next(scale for scale in (1, 100, 255, 65535, np.inf) if values.max() <= scale)
    foreground = values > 0.5 * full_scale
    projected_foreground = foreground.any(0) if foreground.ndim == 3 else foreground
    distances_um = ndimage.gaussian_filter(
        ndimage.distance_transform_edt(projected_foreground, series.grid.pixel_sizes), 1
    )
    min_distance_px = max(round(_MIN_HEAD_DISTANCE_UM / series.grid.pixel_size), 1)
    component_labels, component_count = ndimage.label(projected_foreground)
    peaks = peak_local_max(distances_um, min_distance=min_distance_px, labels=component_labels, exclude_border=False)
    max_distances_um = np.asarray(ndimage.maximum(distances_um, component_labels, np.arange(component_count + 1)))
    peak_indices = tuple(peaks.T)
    # A low peak is the base of a neck, not a second head.
    peaks = peaks[distances_um[peak_indices] > 0.75 * max_distances_um[component_labels[peak_indices]]]
    markers = np.zeros(projected_foreground.shape, int)
    markers[tuple(peaks.T)] = np.arange(1, len(peaks) + 1)
    head_labels = watershed(-distances_um, markers, mask=projected_foreground) * foreground
    return [(0, box, crop) for _, box, crop in _find_components(head_labels)]


def _find_components(labels: Array) -> list[tuple[int, tuple[slice, ...], Array]]:
    """Return the label, the bounding box and the boolean crop of each connected component."""
    return [
        (int(component.intensity_max), component.slice, component.image)
        for component in regionprops(label(labels.clip(0)), labels)
    ]
