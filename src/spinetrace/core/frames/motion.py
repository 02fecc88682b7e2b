"""The motion of the tissue between two frames. It transforms coordinates, never the measured pixels."""

from functools import cached_property

import numpy as np

from spinetrace.core.frames.registered_frame import RegisteredFrame
from spinetrace.core.frames.template import Alignment, Template
from spinetrace.core.image.binned_frame import COARSE_STRIDE
from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.registration.depth import estimate_z_offset
from spinetrace.core.registration.registration_image import RegistrationImage
from spinetrace.core.registration.warping import Warp

_WINDOW_RADIUS = round(4 * MICRON / COARSE_STRIDE)  # coarse pixels: the lateral window of a local z offset
_WINDOW_SIGMA_Z_UM = 3.0  # the Gaussian window along z
_TILT_COST = 0.004  # correlation penalty per µm² of deviation of a local z offset from the global one


class FrameMotion:
    """The transform between two frames, composed through their common template so that errors do not accumulate.

    Parameters
    ----------
    source_frame, target_frame : RegisteredFrame
        If their templates differ, they are registered to each other directly.
    """

    def __init__(self, source_frame: RegisteredFrame, target_frame: RegisteredFrame) -> None:
        self.source_frame = source_frame
        self.target_frame = target_frame
        self._source = source_frame.alignment
        self._target = target_frame.alignment
        if self._source.template is not self._target.template:
            identity = Warp(np.eye(2, 3))
            target_plane = target_frame.binned.registration_plane
            template = Template(source_frame.binned.registration_plane, {source_frame.index: identity})
            self._source = Alignment(template, identity, 1.0, 0.0)
            self._target = template.align_frame(
                target_frame.binned.series, target_frame.index, target_plane, RegistrationImage.from_plane(target_plane)
            )
        self.correlation = min(self._source.correlation, self._target.correlation)
        """Typically about 0.9. 0 if registration failed, in which case the transform is the identity."""
        if not self.correlation:
            self._target = self._source
        self.rotation = self._target.warp.rotation - self._source.warp.rotation
        self.log_gain = self._target.log_gain - self._source.log_gain

    def transform_positions(self, positions: Array) -> Array:
        """Map positions from the source frame to the target frame.

        Parameters
        ----------
        positions : (..., 2) float
            (y, x) in grid pixels. The result has the same shape and unit.
        """
        return self._target.warp(self._source.warp.apply_inverse(positions))

    @cached_property
    def z_offset(self) -> float:
        """The displacement of the whole field along z, in slices."""
        if not (self.source_frame.is_stack and self.correlation):
            return 0.0
        source_stack = self.source_frame.binned.coarse_stack
        return estimate_z_offset(source_stack, self._registered_target_stack, np.ones(len(source_stack)), 0.0, 0.0)

    def estimate_local_z_offset(self, position_grid: Array, z: float) -> float:
        """Estimate the displacement along z around one point, which differs from `z_offset` if the field tilts.

        Parameters
        ----------
        position_grid : (2,) float
            (y, x) in the source frame, in grid pixels.
        z : float
            Depth in the source frame, in slices.

        Returns
        -------
        float
            In slices. 0 for single planes, or if registration failed.
        """
        if not (self.source_frame.is_stack and self.correlation):
            return 0.0
        source_stack = self.source_frame.binned.coarse_stack
        z_step = self.source_frame.z_step
        y, x = np.maximum(np.round(position_grid / COARSE_STRIDE).astype(int), 0)
        window = np.s_[
            :, max(y - _WINDOW_RADIUS, 0) : y + _WINDOW_RADIUS, max(x - _WINDOW_RADIUS, 0) : x + _WINDOW_RADIUS
        ]
        weights = np.exp(-0.5 * ((np.arange(len(source_stack)) - z) * z_step / _WINDOW_SIGMA_Z_UM) ** 2)
        return estimate_z_offset(
            source_stack[window], self._registered_target_stack[window], weights, self.z_offset, _TILT_COST * z_step**2
        )

    @cached_property
    def _registered_target_stack(self) -> Array:
        """The target's coarse stack in the source's lateral coordinates. NaN outside the field."""
        stack = self.target_frame.binned.coarse_stack
        offset = (COARSE_STRIDE - 1) / 2
        source_positions = np.moveaxis(np.indices(stack.shape[1:]), 0, -1) * COARSE_STRIDE + offset
        positions = (self.transform_positions(source_positions) - offset) / COARSE_STRIDE
        pixels = np.clip(np.round(positions).astype(int), 0, np.subtract(stack.shape[1:], 1))
        return np.where((np.abs(pixels - positions) < 1).all(2), stack[:, pixels[..., 0], pixels[..., 1]], np.nan)
