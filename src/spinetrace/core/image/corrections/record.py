"""The corrections that were estimated for one frame, and the mapping between its source and corrected pixels."""

from dataclasses import dataclass, replace

import numpy as np

from spinetrace.core.image.corrections.repeat_motion import RepeatShifts
from spinetrace.core.image.corrections.scan_offset import shift_alternate_lines, split_offset
from spinetrace.core.image.corrections.translation import translate_plane
from spinetrace.core.image.position import Position
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch


@dataclass(frozen=True)
class FrameCorrection:
    """What was found in one frame. The default is no correction. The field names are the keys in a project file.

    Attributes
    ----------
    scan_offset_px : float
        Displacement of the odd lines from the even lines, to the right.
    repeat_shifts_px : tuple of (int, RepeatShifts)
        The index of each slice whose repeats moved, with their shifts.
    slice_shifts_px : tuple of (float, float)
        Displacement (y, x) of every slice, or empty if the stack did not move. They are applied in whole pixels.
    lit_rows : tuple of (int, int, int)
        The slice, the first row and the stop row of each band of stimulation light.
    padded_slices : tuple of int
        The slices that have padding.
    padding_fraction : float
        Of the frame's pixels.
    """

    scan_offset_px: float = 0.0
    repeat_shifts_px: tuple[tuple[int, RepeatShifts], ...] = ()
    slice_shifts_px: tuple[tuple[float, float], ...] = ()
    lit_rows: tuple[tuple[int, int, int], ...] = ()
    padded_slices: tuple[int, ...] = ()
    padding_fraction: float = 0.0

    @property
    def has_moved_pixels(self) -> bool:
        """Whether the corrected frame differs from the source by more than missing pixels."""
        return bool(self.scan_offset_px or self.repeat_shifts_px or self.slice_shifts_px)

    def get_slice_shift(self, z_slices: float | None) -> Array:
        """Return the (2,) int displacement (y, x) in the source of the slice nearest to `z_slices`. 0 if it is None."""
        if z_slices is None or not self.slice_shifts_px:
            return np.zeros(2, int)
        return np.round(self.slice_shifts_px[round(np.clip(z_slices, 0, len(self.slice_shifts_px) - 1))]).astype(int)

    def map_position(self, position: Position, *, to_source: bool) -> Position:
        """Convert a position between the corrected frame and the source. One with no depth is unchanged.

        Parameters
        ----------
        position : Position
        to_source : bool
            False converts from the source.
        """
        if not self.slice_shifts_px:
            return position
        y, x = (self.get_slice_shift(position.optional_z_slices) * (1 if to_source else -1)).tolist()
        return Position.from_yx(position.y_px + y, position.x_px + x, position.optional_z_slices)

    def map_mask(self, mask: Patch, z_slices: float | None, *, to_source: bool) -> Patch:
        """Move an outline with its slice. It stays midway between the two sets of scan lines, as a position does.

        Parameters
        ----------
        mask : Patch
        z_slices : float or None
        to_source : bool
            False converts from the source.
        """
        y, x = (self.get_slice_shift(z_slices) * (1 if to_source else -1)).tolist()
        return replace(mask, top=mask.top + y, left=mask.left + x)

    def locate_source_pixels(self, pixels: Array, z: int) -> Array:
        """Return the (n, 2) rows and columns in the source of corrected pixels. They may lie outside the image.

        Parameters
        ----------
        pixels : (n, 2) int
            Rows and columns.
        z : int
            Index of the slice.
        """
        source_pixels = pixels + self.get_slice_shift(z)
        source_pixels[:, 1] -= np.take(split_offset(self.scan_offset_px), source_pixels[:, 0] % 2)
        return np.asarray(source_pixels)

    def map_labels(self, labels: Array, z: int, *, to_source: bool) -> Array:
        """Move each label with its pixel, between the corrected frame and the source.

        Parameters
        ----------
        labels : (height, width) array
            Not modified. 0 is background.
        z : int
            Index of the slice.
        to_source : bool
            False converts from the source.
        """
        if not to_source:
            labels = shift_alternate_lines(labels, self.scan_offset_px)
        if (shift := self.get_slice_shift(z)).any():
            labels = translate_plane(labels, shift if to_source else -shift, 0)
        return shift_alternate_lines(labels, self.scan_offset_px, inverse=True) if to_source else labels


NO_CORRECTION = FrameCorrection()
