"""The position of a point in one frame."""

import math
from dataclasses import dataclass

import numpy as np

from spinetrace.core.numerics.compiled import Array


@dataclass(frozen=True, slots=True)
class Position:
    """A point in the coordinates of the source image, in which integers are voxel centres.

    Attributes
    ----------
    z_slices : float
        Slice coordinate. 0 if `has_depth` is False.
    y_px, x_px : float
        Row and column coordinates in image pixels, not on the working grid.
    has_depth : bool
        Whether `z_slices` was given or measured. False in a single-plane series, and for a click on the projection
        of a z-stack, whose depth is estimated later from the intensity profile.
    """

    z_slices: float
    y_px: float
    x_px: float
    has_depth: bool = True

    @classmethod
    def from_yx(cls, y_px: float, x_px: float, z_slices: float | None = None) -> Position:
        """Create a position from coordinates in which z is optional, as in tables, project files and layers.

        Parameters
        ----------
        y_px, x_px : float
            Row and column coordinates in image pixels.
        z_slices : float, optional
            Slice coordinate. If None, the position has no depth.

        Returns
        -------
        Position
        """
        if z_slices is None:
            return cls(0.0, y_px, x_px, has_depth=False)
        return cls(z_slices, y_px, x_px)

    def to_yx(self) -> tuple[float, float, float | None]:
        """Return (y_px, x_px, z_slices or None), the inverse of `from_yx`."""
        return self.y_px, self.x_px, self.optional_z_slices

    @property
    def yx_px(self) -> Array:
        """(y, x) in image pixels, shape (2,), float64."""
        return np.array([self.y_px, self.x_px], float)

    @property
    def optional_z_slices(self) -> float | None:
        """`z_slices`, or None if the position has no depth."""
        return self.z_slices if self.has_depth else None

    def get_lateral_distance_px(self, other: Position) -> float:
        """Return the Euclidean distance to `other` in the image plane, in pixels."""
        return math.hypot(self.y_px - other.y_px, self.x_px - other.x_px)

    def get_depth_distance_um(self, other: Position, z_step_um: float) -> float:
        """Return the distance to another position along z.

        Parameters
        ----------
        other : Position
            A position in the same series.
        z_step_um : float
            Distance between slices in µm.

        Returns
        -------
        float
            Distance in µm. 0 if either position has no depth, since it may then lie at the depth of the other.
        """
        if not (self.has_depth and other.has_depth):
            return 0.0
        return abs(self.z_slices - other.z_slices) * z_step_um
