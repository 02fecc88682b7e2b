"""The corrected pixels of a series as a lazy array, for display."""

import numpy as np

from spinetrace.core.image.frame_stack import FrameStack
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.compiled import Array


class CorrectedFrames(FrameStack):
    """One channel of a series after the corrections of its raw data, as float32.

    Parameters
    ----------
    series : Series
    channel : int, optional
        A key of `Series.other_channels`. By default, the tracked channel.
    """

    def __init__(self, series: Series, channel: int | None = None) -> None:
        super().__init__(series.source_shape, np.float32)
        self.series = series
        self._channel = channel

    def read_plane(self, index: int, z: int) -> Array:
        """Return slice `z` of frame `index`, with NaN where data are missing."""
        return self.series.read_plane(index, z, self._channel).astype(np.float32)

    def read_frame(self, index: int) -> Array:
        """Return frame `index`, as YX or ZYX."""
        return np.reshape([self.read_plane(index, z) for z in range(self.series.slice_count)], self.shape[1:])
