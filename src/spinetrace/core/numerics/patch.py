"""A rectangular crop of an image, stored with its offset."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spinetrace.core.numerics.compiled import Array, jit, to_unsigned

Window = tuple[slice, slice]
"""The rows and columns of a rectangle."""


@dataclass(frozen=True, eq=False, slots=True)
class Patch:
    """A crop of an image. It may extend beyond the image: methods then use only the intersection.

    Attributes
    ----------
    top, left : int
        The image row and column of ``values[0, 0]``.
    values : (height, width) ndarray
        Boolean for a mask.
    """

    top: int
    left: int
    values: Array

    @classmethod
    def from_mask(cls, mask: Array, top: int = 0, left: int = 0) -> Patch | None:
        """Crop a mask to its bounding box.

        Parameters
        ----------
        mask : (height, width) ndarray
            Nonzero inside.
        top, left : int
            The image row and column of ``mask[0, 0]``.

        Returns
        -------
        Patch or None
            With a copy of the values. None if the mask is empty.
        """
        y, x, bottom, right = _find_bounds(np.ascontiguousarray(mask, bool))
        if y >= bottom:
            return None
        return cls(top + y, left + x, mask[y:bottom, x:right].copy())

    @classmethod
    def from_bounding_box(cls, patches: Sequence[Patch]) -> Patch:
        """Return the smallest patch that contains all `patches`. Its boolean values are uninitialized."""
        top = min(patch.top for patch in patches)
        left = min(patch.left for patch in patches)
        bottom = max(patch.bottom for patch in patches)
        right = max(patch.right for patch in patches)
        return cls(top, left, np.empty((bottom - top, right - left), bool))

    @property
    def bottom(self) -> int:
        """The image row after the last one."""
        return self.top + int(self.values.shape[0])

    @property
    def right(self) -> int:
        """The image column after the last one."""
        return self.left + int(self.values.shape[1])

    def find_intersection(self, image: Array, top: int = 0, left: int = 0) -> tuple[Window, Window] | None:
        """Return the intersection as slices of this patch and of an `image` that starts at (top, left)."""
        y_offset, x_offset = self.top - top, self.left - left
        height, width = self.values.shape
        y, x = max(y_offset, 0), max(x_offset, 0)
        bottom = min(y_offset + height, image.shape[0])
        right = min(x_offset + width, image.shape[1])
        if y >= bottom or x >= right:
            return None
        patch_window = slice(y - y_offset, bottom - y_offset), slice(x - x_offset, right - x_offset)
        image_window = slice(y, bottom), slice(x, right)
        return patch_window, image_window

    def add_to(self, image: Array, factor: float = 1.0) -> None:
        """Add the values to an image.

        Parameters
        ----------
        image : (height, width) float ndarray
            Modified in place.
        factor : float
            Multiplies the values.
        """
        _add_values(image, self.values, self.top, self.left, float(factor))

    def compute_dot_product(self, image: Array, top: int = 0, left: int = 0) -> float:
        """Sum an image, with this patch's values as the weights.

        Parameters
        ----------
        image : (height, width) float32 ndarray
        top, left : int
            The position of ``image[0, 0]``, if `image` is itself a crop.
        """
        return _compute_dot_product(image, self.values, self.top - top, self.left - left)

    def paint_label(self, image: Array, label: int) -> None:
        """Write a label into an image wherever this boolean patch is true.

        Parameters
        ----------
        image : (height, width) ndarray
            Modified in place.
        label : int
        """
        if intersection := self.find_intersection(image):
            patch_window, image_window = intersection
            image[image_window][self.values[patch_window]] = label

    def crop_image(self, image: Array, top: int = 0, left: int = 0, fill_value: float | np.float32 = 0) -> Array:
        """Copy the region of an image that this patch covers.

        Parameters
        ----------
        image : (height, width) ndarray
        top, left : int
            The position of ``image[0, 0]``, if `image` is itself a crop.
        fill_value : float
            For pixels outside `image`.

        Returns
        -------
        ndarray
            With the shape of `values` and the dtype of `image`.
        """
        crop = np.empty(self.values.shape, image.dtype)
        crop.fill(fill_value)
        if intersection := self.find_intersection(image, top, left):
            patch_window, image_window = intersection
            crop[patch_window] = image[image_window]
        return crop

    def crop_patch(self, other: Patch, fill_value: float | np.float32 = 0) -> Array:
        """Copy the region of another patch that this one covers.

        Parameters
        ----------
        other : Patch
            Supplies the values.
        fill_value : float
            For pixels outside `other`.

        Returns
        -------
        ndarray
            With the shape of this patch and the dtype of `other`.
        """
        return self.crop_image(other.values, other.top, other.left, fill_value)

    def overlaps_box(self, other: Patch) -> bool:
        """Return whether the two rectangles intersect, whatever their values."""
        return self.find_intersection(other.values, other.top, other.left) is not None

    def merge_mask(self, other: Patch) -> Patch:
        """Return the union of two boolean patches."""
        box = Patch.from_bounding_box([self, other])
        return Patch(box.top, box.left, box.crop_patch(self) | box.crop_patch(other))

    def scale_values(self, factor: float) -> Patch:
        """Return a copy whose values are multiplied by `factor`, rounded to float32."""
        return Patch(self.top, self.left, self.values * np.float32(factor))

    def pad_values(self, margin: int) -> Patch:
        """Return a copy with `margin` pixels of zeros on every side."""
        height, width = self.values.shape
        values = np.zeros((height + 2 * margin, width + 2 * margin), self.values.dtype)
        values[margin : margin + height, margin : margin + width] = self.values
        return Patch(self.top - margin, self.left - margin, values)


def find_overlapping_patches(patches: Sequence[Patch]) -> list[list[int]]:
    """Find the intersecting rectangles, by a sweep from left to right.

    Parameters
    ----------
    patches : sequence of Patch

    Returns
    -------
    list of list of int
        For each patch, its own index and then the indices of those that intersect it.
    """
    boxes = [(patch.top, patch.left, patch.bottom, patch.right) for patch in patches]
    overlaps = [[index] for index in range(len(boxes))]
    active_indices: list[int] = []
    for index in sorted(range(len(boxes)), key=lambda index: boxes[index][1]):
        top, left, bottom, _ = boxes[index]
        active_indices = [other for other in active_indices if boxes[other][3] > left]
        for other in active_indices:
            other_top, _, other_bottom, _ = boxes[other]
            if other_top < bottom and other_bottom > top:
                overlaps[index].append(other)
                overlaps[other].append(index)
        active_indices.append(index)
    return overlaps


@jit
def _find_bounds(mask: Array) -> tuple[int, int, int, int]:
    """Return the half-open (top, left, bottom, right) of a mask. If it is empty, top ≥ bottom."""
    top, left = mask.shape[0], mask.shape[1]
    bottom, right = 0, 0
    for row in range(mask.shape[0]):
        for column in range(mask.shape[1]):
            if mask[row, column]:
                top, left = min(top, row), min(left, column)
                bottom, right = row + 1, max(right, column + 1)
    return top, left, bottom, right


@jit
def _compute_dot_product(image: Array, values: Array, top: int, left: int) -> float:
    total = 0.0
    for row in range(max(-top, 0), min(values.shape[0], image.shape[0] - top)):
        for column in range(max(-left, 0), min(values.shape[1], image.shape[1] - left)):
            pixel_value = image[to_unsigned(row + top), to_unsigned(column + left)]
            total += pixel_value * values[to_unsigned(row), to_unsigned(column)]
    return total


@jit
def _add_values(image: Array, values: Array, top: int, left: int, factor: float) -> None:
    for row in range(max(-top, 0), min(values.shape[0], image.shape[0] - top)):
        for column in range(max(-left, 0), min(values.shape[1], image.shape[1] - left)):
            y, x = to_unsigned(row + top), to_unsigned(column + left)
            image[y, x] += factor * values[to_unsigned(row), to_unsigned(column)]
