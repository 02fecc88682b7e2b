"""Imports seeds and anchors from other tools' label images and probability maps, and from ImageJ ROIs."""

import itertools
import logging
from pathlib import Path

import numpy as np
from roifile import ROI_TYPE, ImagejRoi

from spinetrace.core.errors import InputError
from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import Seed, Segmentation
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.patch import Patch
from spinetrace.io.axes import ChannelRequiredError
from spinetrace.io.images import ImageSource, describe_image, open_image
from spinetrace.io.rois import INFERRED_SUFFIX, ROI_NAME_PATTERN, get_roi_indices, rasterize_roi
from spinetrace.project.label_masks import extract_label_anchors
from spinetrace.project.segmentation_import import (
    DrawnRegion,
    assign_spine_numbers,
    build_region_anchors,
    extract_map_seeds,
    merge_drawn_regions,
)

_ROI_SUFFIXES = (".roi", ".zip")
logger = logging.getLogger(__name__)


def read_initial_seeds(path: Path, frame: int, series: Series) -> dict[int, Seed]:
    """Return seeds by spine number.

    Parameters
    ----------
    path : Path
        ImageJ ROIs, a label image or a probability map. Of two channels, the second is used.
    frame : int
        Frame of the seeds for which the file gives none.
    series : Series
        The image that the file refers to.

    Raises
    ------
    InputError
        If the file is unreadable, or its shape does not match `series`.
    """
    if path.suffix.lower() in _ROI_SUFFIXES:
        return _read_roi_seeds(path, frame, series)
    try:
        values = open_image(ImageSource(path)).frames
    except ChannelRequiredError as error:
        if error.channel_count != 2:
            raise InputError(
                f"{path.name} has {error.channel_count} channels. Save the spines' channel alone."
            ) from error
        values = open_image(ImageSource(path, channel=1)).frames  # DeepD3 writes dendrites, then spines
    if values.shape == series.source_shape:
        return extract_map_seeds(np.asarray(values[min(max(frame, 0), len(values) - 1)]), frame, series)
    if np.prod(values.shape[:-2]) not in (1, series.slice_count):
        shape = describe_image(ImageSource(path)).shape
        raise InputError(f"{path.name} has shape {shape}, which fits no frame of {series.source_shape}.")
    return extract_map_seeds(np.asarray(values).squeeze(), frame, series)


def read_anchors(path: Path, series: Series) -> dict[tuple[int, int], Segmentation]:
    """Return user-drawn segmentations by (spine, frame).

    Parameters
    ----------
    path : Path
        ImageJ ROIs or a label image. ROIs whose names have `INFERRED_SUFFIX` are skipped.
    series : Series
        The image that the file refers to.

    Raises
    ------
    InputError
        If the file is unreadable, or an ROI lacks its frame or slice.
    """
    if path.suffix.lower() not in _ROI_SUFFIXES:
        return extract_label_anchors(open_image(ImageSource(path)).frames, series)
    regions = []
    areas = [(roi, mask) for roi, mask in _read_rois(path, series) if mask]
    for roi, mask in areas:
        if INFERRED_SUFFIX in roi.name:
            continue
        spine, frame, z = _locate_roi(roi, series)
        if (frame is None and len(series) > 1) or (z is None and series.is_stack):
            raise InputError(
                f"The ROI {roi.name} in {path.name} does not say which frame or slice it is on. "
                "Add it to the ROI Manager while the whole series is open."
            )
        regions.append(_create_region(spine, frame or 0, z, mask, series))
    if len(regions) < len(areas):
        logger.warning(f"ROIs whose names end in {INFERRED_SUFFIX} are no anchors. Rename one to make it an anchor.")
    return build_region_anchors(regions, series)


def _read_roi_seeds(path: Path, frame: int, series: Series) -> dict[int, Seed]:
    """Return a seed for each point, and for each area in `frame`. If all areas have one frame, all count."""
    rois = _read_rois(path, series)
    areas = [(_locate_roi(roi, series), mask) for roi, mask in rois if mask]
    roi_frames = {roi_frame for (_, roi_frame, _), _ in areas}
    regions = [
        _create_region(spine, frame if roi_frame is None else roi_frame, z, mask, series)
        for (spine, roi_frame, z), mask in areas
        if len(roi_frames) == 1 or roi_frame in (None, frame)
    ]
    # On a series of stacks, a plane's number may be a slice of one stack, or a frame of their projection.
    has_depth = len(series) == 1 or any(roi.z_position for roi, _ in rois)
    numbered_seeds = []
    for spine, region_frame, segmentation in merge_drawn_regions(regions, series):
        position = segmentation.position if has_depth else Position.from_yx(segmentation.y_px, segmentation.x_px)
        numbered_seeds.append((spine, Seed(region_frame, position, segmentation.mask)))
    for roi, _ in rois:
        if roi.roitype == ROI_TYPE.POINT:
            planes = itertools.repeat(0) if roi.counter_positions is None else roi.counter_positions.tolist()
            for (x, y), plane in zip(np.asarray(roi.coordinates(), float).tolist(), planes, strict=False):
                spine, roi_frame, z = _locate_roi(roi, series)
                z = z if has_depth else None
                if plane:  # counted through channels, slices and frames
                    roi_frame, z = divmod((plane - 1) // (len(series.other_channels) + 1), series.slice_count)
                seed_frame = frame if roi_frame is None else roi_frame
                position = series.convert_from_source(seed_frame, series.make_position(y, x, z))
                numbered_seeds.append((spine, Seed(seed_frame, position)))
    return assign_spine_numbers(numbered_seeds, series)


def _create_region(spine: int, frame: int, z: int | None, mask: Patch, series: Series) -> DrawnRegion:
    """Return the region of an ROI that was drawn on the source, in the coordinates of the corrected frame."""
    return DrawnRegion(spine, frame, z, series.corrector.get_correction(frame).map_mask(mask, z, to_source=False))


def _locate_roi(roi: ImagejRoi, series: Series) -> tuple[int, int | None, int | None]:
    """Return the spine number (0 if unnamed), and the frame and slice indices (None if unspecified)."""
    name_match = ROI_NAME_PATTERN.match(roi.name)
    frame, z = get_roi_indices(roi, is_stack=series.is_stack)
    if frame is None and name_match and name_match[2]:
        frame = int(name_match[2])
    return int(name_match[1]) if name_match else 0, frame, z


def _read_rois(path: Path, series: Series) -> list[tuple[ImagejRoi, Patch | None]]:
    """Return each ROI with its mask clipped to the field, or with None if it is not an area."""
    try:
        rois = ImagejRoi.fromfile(path)
        masks = [(roi, rasterize_roi(roi)) for roi in (rois if isinstance(rois, list) else [rois])]
    except Exception as error:  # a damaged file can raise anything from a decoder
        raise InputError(f"{path.name} cannot be read as ImageJ ROIs. Check the path, or save it again.") from error
    field_mask = np.ones(series.plane_shape, bool)
    # A mask entirely outside the field is returned unclipped, so that later validation reports it.
    return [
        (roi, mask and (Patch.from_mask(mask.values & mask.crop_image(field_mask), mask.top, mask.left) or mask))
        for roi, mask in masks
    ]
