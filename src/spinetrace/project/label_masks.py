"""Converts label images to the masks and anchors of single spines."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import ndimage

from spinetrace.core.errors import InputError
from spinetrace.core.image.segmentation import Segmentation, SliceExtent
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.project.project import MAX_SPINE_NUMBER
from spinetrace.project.validation import check_mask_size


def extract_label_anchors(labels: Any, series: Series) -> dict[tuple[int, int], Segmentation]:
    """Convert a label stack to fixed segmentations.

    Parameters
    ----------
    labels : Any
        An integer array of the shape of `series`. The value is the spine number, and 0 is background.
    series : Series
        The series that was labelled.

    Returns
    -------
    dict[tuple[int, int], Segmentation]
        By (spine, frame).

    Raises
    ------
    InputError
        If the shape differs, a label is out of range, or a mask is too large.
    """
    labels = np.asarray(labels)[None] if len(np.shape(labels)) == 2 else labels
    if tuple(np.shape(labels)) != series.source_shape:
        raise InputError(
            f"The anchors have shape {tuple(np.shape(labels))} and the image {series.source_shape}. "
            "Give a label stack of the image's shape, with zeros in the frames that have no anchor."
        )
    anchors = {}
    for frame in range(len(series)):
        for spine, box, voxels in _extract_label_regions(convert_source_labels(labels[frame], frame, series)):
            mask = Patch(box[-2].start, box[-1].start, voxels)
            depth = None
            if series.is_stack:
                z = box[0].start + float(ndimage.center_of_mass(voxels)[0])
                mask = replace(mask, values=voxels.max(0))
                depth = SliceExtent(z, box[0].start, box[0].stop - 1, voxels)
            check_mask_size(spine, mask, series)
            anchors[spine, frame] = Segmentation.from_drawn_mask(mask, depth)
    return anchors


def convert_source_labels(labels: Any, frame: int, series: Series) -> Array:
    """Move the labels of one frame from the source's pixels to the corrected ones.

    Parameters
    ----------
    labels : array-like
        YX or ZYX. 0 is background. A YX projection of a stack is unchanged.
    frame : int
    series : Series

    Returns
    -------
    ndarray
        Of the shape of `labels`.
    """
    values = np.asarray(labels)
    if values.shape != series.source_shape[1:] or not values.any():
        return values
    correction = series.corrector.get_correction(frame)
    if not correction.has_moved_pixels:
        return values
    planes = [
        correction.map_labels(plane, z, to_source=False) for z, plane in enumerate(values.reshape(series.shape[1:]))
    ]
    return np.reshape(planes, values.shape)


def crop_label_masks(labels: Array) -> dict[int, Patch]:
    """Split a label image into masks.

    Parameters
    ----------
    labels : Array
        (height, width), with integer values from 0 to `MAX_SPINE_NUMBER`.

    Returns
    -------
    dict[int, Patch]
        The boolean crop of each non-zero label.
    """
    return {value: Patch(box[0].start, box[1].start, crop) for value, box, crop in _extract_label_regions(labels)}


def _extract_label_regions(labels: Array) -> list[tuple[int, tuple[slice, ...], Array]]:
    """Return the value, the bounding box and the boolean crop of each non-zero label."""
    min_label = labels.min()
    max_label = labels.max()
    is_in_range = math.isfinite(max_label) and 0 <= min_label <= max_label <= MAX_SPINE_NUMBER
    if not is_in_range or (labels.dtype.kind == "f" and (labels % 1).any()):
        raise InputError(
            f"The labels run from {min_label} to {max_label}. They must be whole numbers, 0 to {MAX_SPINE_NUMBER}."
        )
    boxes = ndimage.find_objects(labels.astype(np.uint16, copy=False))
    return [(value, box, labels[box] == value) for value, box in enumerate(boxes, 1) if box]
