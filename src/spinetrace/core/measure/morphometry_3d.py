"""The calibration that converts a relative volume to µm³ in a z-stack."""

import math

import numpy as np

from spinetrace.core.frames.dendrites import AttachmentPoint
from spinetrace.core.frames.registered_frame import RegisteredFrame
from spinetrace.core.image.grid import GRID_PITCH_UM

# Of a spine's intensity, relative to a shaft's: its neck and the defocused signal outside its slab are partly missed.
_COLLECTED_FRACTION = 0.92


def estimate_shaft_thickness(
    registered_frame: RegisteredFrame, attachment: AttachmentPoint, radius_grid: float
) -> float:
    """Return the thickness of dye that corresponds to the shaft's peak intensity, in grid pixels.

    Per unit length, a cylinder has the intensity peak × equivalent width and the volume πr², or more if it slopes.

    Parameters
    ----------
    registered_frame : RegisteredFrame
        The frame.
    attachment : AttachmentPoint
        The centre of the reference segment of the shaft.
    radius_grid : float
        The shaft's radius there.
    """
    point_slice = attachment.reference_slice
    tube = registered_frame.full_decomposition.shafts.tubes[attachment.tube_index]
    depths = registered_frame.shaft_depths[attachment.tube_index][point_slice]
    slope_factor = np.hypot(1, np.diff(depths) * registered_frame.z_step / GRID_PITCH_UM).mean()
    width = tube.equivalent_width[point_slice].mean()
    return float(math.pi * radius_grid**2 * slope_factor / width / _COLLECTED_FRACTION)
