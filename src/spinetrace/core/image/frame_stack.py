"""A TYX or TZYX array whose frames are produced on demand."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from spinetrace.core.numerics.compiled import Array


class FrameStack(ABC):
    """A lazy array that implements the subset of numpy's indexing that napari needs.

    Parameters
    ----------
    shape : tuple of int
        TYX or TZYX.
    dtype : dtype-like
        Of every frame.
    """

    has_repeats = False
    """Whether each plane is the mean of several scans, which `read_repeats` returns."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.size = math.prod(shape)
        self.ndim = len(shape)

    @abstractmethod
    def read_frame(self, index: int) -> Array:
        """Return frame `index` as a YX or ZYX array."""

    def read_plane(self, index: int, z: int) -> Array:
        """Return one slice of a z-stack. Override it if that is cheaper than a frame: the viewer reads single slices.

        Parameters
        ----------
        index, z : int
            Indices of the frame and the slice.
        """
        return np.asarray(self.read_frame(index)[z])

    def read_repeats(self, index: int, z: int) -> list[Array]:
        """Return the scans that one slice is the mean of, or an empty list if they are not stored.

        Parameters
        ----------
        index, z : int
            Indices of the frame and the slice.
        """
        return []

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return map(self.read_frame, range(len(self)))

    def __deepcopy__(self, _: Any) -> Any:
        """Return `self`, which is immutable and may hold an open file."""
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> Any:
        if (
            self.ndim == 4
            and isinstance(key, tuple)
            and len(key) > 1
            and all(isinstance(component, int | np.integer) for component in key[:2])
        ):
            return self.read_plane(range(len(self))[key[0]], range(self.shape[1])[key[1]])[key[2:]]
        frames, key = self._localize_key(key)
        if len(frames) == 1:
            return self.read_frame(frames[0])[None][key]
        stack = np.empty((len(frames), *self.shape[1:]), self.dtype)
        for output_index, index in enumerate(frames):
            stack[output_index] = self.read_frame(index)
        return stack[key]

    def _localize_key(self, key: Any, axis: int = 0) -> tuple[list[int], tuple[Any, ...]]:
        """Return the indices on `axis` that `key[0]` selects, and the equivalent key for a stack of only those."""
        axis_key, *trailing_key = key if isinstance(key, tuple) and key else (key,)
        if isinstance(axis_key, slice):
            return list(range(self.shape[axis])[axis_key]), (slice(None), *trailing_key)
        if np.asarray(axis_key).dtype.kind not in "iu":
            return list(range(self.shape[axis])), key
        frames, local_indices = np.unique(np.arange(self.shape[axis])[axis_key], return_inverse=True)
        return frames.tolist(), (local_indices.reshape(np.shape(axis_key))[()], *trailing_key)
