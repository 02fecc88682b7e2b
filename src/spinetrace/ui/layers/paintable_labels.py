"""The array behind the labels layer. It stores only the strokes that have not been applied to the project yet."""

from typing import Any

import numpy as np

from spinetrace.analysis.label_frames import LabelFrames
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.project.project import Project

MasksBySpineAndFrame = dict[tuple[int, int], Patch | None]


class PaintableLabels(LabelFrames):
    """Lazy labels that napari's brush can write to. Writes are buffered until `pop_strokes`.

    Parameters
    ----------
    project : Project
        Supplies the segmentations, and the initial masks of untracked seeds.
    """

    def __init__(self, project: Project) -> None:
        super().__init__(project.series, project.state, is_corrected=True)
        self._strokes: dict[tuple[int, int], tuple[Array, Array]] = {}
        """By frame and slice: the plane's labels before and after painting."""

    def __deepcopy__(self, _: Any) -> Array:
        """Return an in-memory array, so that napari's Duplicate Layer is independent of the project."""
        return np.asarray(self)

    def read_plane(self, index: int, z: int) -> Array:
        """Return the labels of slice `z` of frame `index`, including the buffered strokes."""
        if (index, z) in self._strokes:
            return self._strokes[index, z][1].copy()
        return self._render_project_plane(index, z)

    def __getitem__(self, key: Any) -> Any:
        planes, local_key = self._locate_planes(key)
        if local_key is not None and len(planes) == 1:  # a brush reads a few pixels at every step
            plane = (
                self._strokes[planes[0]][1] if planes[0] in self._strokes else self._render_project_plane(*planes[0])
            )
            return np.array(plane.reshape((1,) * (self.ndim - 2) + plane.shape)[local_key])
        return super().__getitem__(key)

    def __setitem__(self, key: Any, values: Any) -> None:
        planes, local_key = self._locate_planes(key)
        for plane in set(planes) - self._strokes.keys():
            self._strokes[plane] = self._render_project_plane(*plane), self._render_project_plane(*plane)
        stack = np.stack([self._strokes[plane][1] for plane in planes])
        frame_count = len({index for index, _ in planes})
        stack_view = stack.reshape(frame_count, -1, *stack.shape[1:]) if self.ndim == 4 else stack
        stack_view[local_key] = values
        for plane, painted in zip(planes, stack, strict=True):
            self._strokes[plane] = self._strokes[plane][0], painted

    def pop_strokes(self) -> dict[int, MasksBySpineAndFrame]:
        """Return the masks that the buffered strokes produce, and clear the buffer.

        A spine that was only painted over is not included: the project subtracts the overlap from it.

        Returns
        -------
        dict of int to dict
            By slice, and then by (spine, frame): the new mask of each painted or erased spine. None if it is empty.
        """
        masks: dict[int, MasksBySpineAndFrame] = {}
        strokes, self._strokes = self._strokes, {}
        for (frame, z), (before, after) in strokes.items():
            is_changed = before != after
            for spine in np.unique(np.where(after[is_changed], after[is_changed], before[is_changed])).tolist():
                mask = Patch.from_mask(after == spine)
                segmentation = self.state.segmentations.get((spine, frame))
                # A slice may show only part of the projected mask, or none of it.
                if segmentation and segmentation.mask and segmentation.depth:
                    projection = np.zeros(after.shape, bool)
                    segmentation.mask.paint_label(projection, True)
                    mask = Patch.from_mask(
                        np.where(is_changed & (before == spine), False, projection | (after == spine))
                    )
                masks.setdefault(z, {})[spine, frame] = mask
        return masks

    def _locate_planes(self, key: Any) -> tuple[list[tuple[int, int]], Any]:
        """Return the (frame, slice) pairs that `key` selects, and the equivalent key for a stack of only those."""
        frames, local_key = self._localize_key(key)
        slices = [0]
        if self.ndim == 4:
            slices, remaining_key = self._localize_key(local_key[1:] or slice(None), axis=1)
            local_key = (local_key[0], *remaining_key)
        return [(frame, z) for frame in frames for z in slices], local_key

    def _render_project_plane(self, index: int, z: int) -> Array:
        """Return a plane's labels without the strokes, with the initial masks of the untracked seeds."""
        labels = super().read_plane(index, z)
        for spine, seed in self.state.seeds.items():
            is_in_plane = seed.frame == index and (not seed.position.has_depth or abs(seed.position.z_slices - z) < 1.5)
            if seed.initial_mask and is_in_plane and (spine, index) not in self.state.segmentations:
                seed.initial_mask.paint_label(labels, spine)
        return labels
