"""Resolves overlaps between the masks of different spines in one frame."""

from collections.abc import Iterable
from dataclasses import replace

from spinetrace.core.image.segmentation import Segmentation
from spinetrace.core.numerics.patch import Patch


def subtract_masks(segmentation: Segmentation, priority_segmentations: Iterable[Segmentation]) -> Segmentation:
    """Remove from a segmentation the pixels that other segmentations at the same depth cover.

    Parameters
    ----------
    segmentation : Segmentation
        The segmentation that loses pixels.
    priority_segmentations : Iterable[Segmentation]
        Segmentations in the same frame that take precedence.

    Returns
    -------
    Segmentation
        `segmentation` itself if nothing overlaps, and an absent segmentation if no pixel remains.
    """
    mask = segmentation.mask
    if mask is None:
        return segmentation
    remaining_pixels = mask.values
    for neighbour in priority_segmentations:
        if neighbour.mask and mask.overlaps_box(neighbour.mask) and segmentation.has_common_slice(neighbour):
            remaining_pixels = remaining_pixels & ~mask.crop_patch(neighbour.mask)
    if remaining_pixels is mask.values or remaining_pixels.sum() == mask.values.sum():
        return segmentation
    remaining_mask = Patch.from_mask(remaining_pixels, mask.top, mask.left)
    if not remaining_mask:
        return segmentation.replace_state("absent")
    return replace(
        segmentation, mask=remaining_mask, depth=segmentation.depth and replace(segmentation.depth, voxels=None)
    )
