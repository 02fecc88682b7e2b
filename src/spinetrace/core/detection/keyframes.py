"""Selects the frames that the network runs on, and holds the detections in each.

Positions are z, y and x in µm, with y and x measured on the working grid.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from spinetrace.core.detection.head_detection import HeadDetections, detect_heads
from spinetrace.core.frames.registered_frame import RegisteredFrame
from spinetrace.core.frames.template import Alignment
from spinetrace.core.image.grid import GRID_PITCH_UM, MICRON
from spinetrace.core.image.position import Position
from spinetrace.core.image.series import Series
from spinetrace.core.networks.runtime import Network
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.threads import Threads
from spinetrace.core.registration.warping import Warp


@dataclass(frozen=True)
class Parameters:
    """The parameters of keyframe selection within one session."""

    min_keyframe_count: int = 12  # enough to average out noise for a persistent spine
    max_keyframe_count: int = 60  # bounds time and memory in a long series
    keyframe_interval: int = 8  # frames, within those limits
    head_diameter_grid: int = round(0.7 * MICRON)  # all of it must be scanned for a non-detection to count


PARAMETERS = Parameters()


@dataclass(frozen=True, eq=False)
class KeyframeDetections:
    """The heads detected in one keyframe, and the region in which a head could have been detected.

    Attributes
    ----------
    heads : HeadDetections
        With y and x measured on the working grid, in µm.
    alignment : Alignment
        The registration of the frame to its template.
    packed_visibility_mask : ndarray of uint8, shape (height, ceil(width / 8))
        Where a whole head is observable on the working grid, packed in bits along x.
    depth_range_um : tuple of float
        The same along z. It excludes the outermost slices, where an undetected spine may be just outside the stack.
    """

    heads: HeadDetections
    alignment: Alignment
    packed_visibility_mask: Array
    depth_range_um: tuple[float, float]

    @classmethod
    def from_frame(cls, registered_frame: RegisteredFrame, network: Network, threads: Threads) -> KeyframeDetections:
        """Run the detector on one frame.

        Parameters
        ----------
        registered_frame : RegisteredFrame
            A frame of a series whose pixel sizes are known.
        network : Network
            The detector's U-Net.
        threads : Threads
            Runs the network.
        """
        series = registered_frame.binned.series
        assert series.pixel_sizes
        observed = registered_frame.binned.sum_projection.observed.astype(np.uint8)
        frame = np.array(registered_frame.binned.source_planes, np.float32)
        # A registered stack is padded with constant slices, which are skipped.
        data_slices = [z for z, plane in enumerate(frame) if np.fmax.reduce(plane, None) > np.fmin.reduce(plane, None)]
        first_slice = min(data_slices, default=0)
        last_slice = max(data_slices, default=0)
        if not observed.all():
            frame[:, cv2.resize(observed, frame.shape[:0:-1], interpolation=cv2.INTER_NEAREST_EXACT) == 0] = np.nan
        stack = frame[first_slice : last_slice + 1]
        heads = detect_heads(network, stack, series.pixel_sizes, series.z_step, bool(series.session_starts), threads)
        if heads.intensity_map:
            heads.intensity_map.origin_um[0] += first_slice * series.z_step
        heads.positions_um[:, 0] += first_slice * series.z_step
        heads.positions_um[:, 1:] = GRID_PITCH_UM * series.grid.to_grid(heads.positions_um[:, 1:] / series.pixel_sizes)
        visibility_mask = cv2.erode(observed, np.ones((PARAMETERS.head_diameter_grid,) * 2, np.uint8), borderValue=0)
        depth_range_um = (-np.inf, np.inf)
        if series.slice_count > 1:
            depth_range_um = ((first_slice + 0.5) * series.z_step, (last_slice - 0.5) * series.z_step)
        return cls(heads, registered_frame.alignment, np.packbits(visibility_mask > 0, 1), depth_range_um)

    def register_heads(self, origin_um: Array) -> HeadDetections:
        """Return the heads with their positions and shaft directions in template coordinates.

        Parameters
        ----------
        origin_um : ndarray, shape (3,)
            Added to the positions.
        """
        warp = self.alignment.warp
        positions_um = warp_positions(warp.apply_inverse, self.heads.positions_um)
        directions = np.linalg.solve(warp.affine[:, :2], self.heads.shaft_directions.T).T
        return self.heads._replace(positions_um=positions_um + origin_um, shaft_directions=directions)

    def sample_log_intensities(self, positions_um: Array, series: Series) -> Array:
        """Return the log of the normalized fluorescence at each position, shape (n,), or 0 if it was not kept.

        Parameters
        ----------
        positions_um : ndarray, shape (n, 3)
            The z, y and x in this keyframe.
        series : Series
            The series of this keyframe.
        """
        if self.heads.intensity_map is None:
            return np.zeros(len(positions_um))
        assert series.pixel_sizes
        yx_um = series.grid.to_pixels(positions_um[:, 1:] / GRID_PITCH_UM) * series.pixel_sizes
        return self.heads.intensity_map.sample_log_intensities(np.column_stack([positions_um[:, 0], yx_um]))

    def is_in_view(self, positions_um: Array) -> Array:
        """Return whether a whole head is observable at each position, as bool of shape (n,).

        Parameters
        ----------
        positions_um : ndarray, shape (n, 3)
            The z, y and x in this keyframe.
        """
        visibility_mask = np.unpackbits(self.packed_visibility_mask, 1)
        max_index = np.subtract(visibility_mask.shape, 1)
        indices = np.round(positions_um[:, 1:] / GRID_PITCH_UM).astype(int).clip(0, max_index)
        min_z_um, max_z_um = self.depth_range_um
        z_um = positions_um[:, 0]
        return np.asarray((visibility_mask[*indices.T] > 0) & (min_z_um <= z_um) & (z_um <= max_z_um))


def select_keyframes(series: Series) -> list[int]:
    """Select the frames that the network runs on.

    Parameters
    ----------
    series : Series
        The time series.

    Returns
    -------
    list of int
        Sorted. With several sessions, the first and last frame of each, through which tracks enter it.
        Otherwise evenly spaced frames.
    """
    last_frame = len(series) - 1
    if series.session_starts:
        session_ends = [frame - 1 for frame in series.session_starts]
        return sorted({0, last_frame, *series.session_starts, *session_ends})
    keyframe_count = np.clip(
        last_frame // PARAMETERS.keyframe_interval + 1, PARAMETERS.min_keyframe_count, PARAMETERS.max_keyframe_count
    )
    return sorted({round(frame) for frame in np.linspace(0, last_frame, keyframe_count)})


def convert_to_um(series: Series, position: Position) -> Array:
    """Return `position` as (z, y, x) in µm, shape (3,), with y and x measured on the working grid of `series`."""
    return np.array([position.z_slices * series.z_step, *GRID_PITCH_UM * series.grid.to_grid(position.yx_px)])


def warp_positions(warp: Warp | Callable[[Array], Array], positions_um: Array) -> Array:
    """Return the positions with y and x transformed and z unchanged, shape (n, 3), in µm.

    Parameters
    ----------
    warp : Warp or callable
        Maps (n, 2) points on the working grid.
    positions_um : ndarray, shape (n, 3)
        The z, y and x.
    """
    return np.column_stack([positions_um[:, 0], GRID_PITCH_UM * warp(positions_um[:, 1:] / GRID_PITCH_UM)])
