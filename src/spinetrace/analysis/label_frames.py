"""A project's segmentations as label images, which are rendered on demand."""

import numpy as np

from spinetrace.core.image.frame_stack import FrameStack
from spinetrace.core.image.segmentation import Segmentation
from spinetrace.core.image.series import Series
from spinetrace.core.models.spine.necks import extract_head_mask
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.imaging import warp_affine
from spinetrace.core.numerics.patch import Patch
from spinetrace.project.project import Project
from spinetrace.project.state import ProjectState


class LabelFrames(FrameStack):
    """A lazy TYX or TZYX uint16 array whose values are spine numbers, with 0 for the background.

    Parameters
    ----------
    series : Series
        Gives the shape.
    state : ProjectState
        Supplies the segmentations. It is not copied, so later edits are visible.
    is_corrected : bool
        Whether the labels lie on the corrected pixels, which the window shows. By default they lie on the source's.
    """

    def __init__(self, series: Series, state: ProjectState, *, is_corrected: bool = False) -> None:
        super().__init__(series.source_shape, np.uint16)
        self._corrector = None if is_corrected else series.corrector
        self.state = state

    def read_frame(self, index: int) -> Array:
        """Return the labels of frame `index`, as YX or ZYX."""
        if self.ndim == 3:
            return self.read_plane(index, 0)
        return np.stack([self.read_plane(index, z) for z in range(self.shape[1])])

    def read_plane(self, index: int, z: int) -> Array:
        """Render the labels of one plane. Where masks overlap, the user's cover the tracker's.

        Parameters
        ----------
        index, z : int
            The indices of the frame and of the slice.
        """
        labels = np.zeros(self.shape[-2:], self.dtype)
        for spine, segmentation in sorted(
            self.state.get_frame_segmentations(index).items(), key=lambda item: (item[1].is_fixed, item[0])
        ):
            if mask := self._get_mask(segmentation, z):
                mask.paint_label(labels, spine)
        if self._corrector and labels.any():
            return self._corrector.get_correction(index).map_labels(labels, z, to_source=True)
        return labels

    def _get_mask(self, segmentation: Segmentation, z: int) -> Patch | None:
        """Return the pixels to label in slice `z`. Subclasses select a compartment."""
        return segmentation.get_slice_mask(z)


class CompartmentFrames(LabelFrames):
    """Labels of only the heads, or of only the necks.

    Parameters
    ----------
    series, state
        See `LabelFrames`.
    is_head : bool
        Whether to label the heads. If not, the remainder of each mask is labelled.
    """

    def __init__(self, series: Series, state: ProjectState, is_head: bool) -> None:
        super().__init__(series, state)
        self._is_head = is_head

    def _get_mask(self, segmentation: Segmentation, z: int) -> Patch | None:
        if (mask := segmentation.get_slice_mask(z)) is None or not mask.values.any():
            return None
        head_mask = extract_head_mask(
            mask.values, (segmentation.position.y_px - mask.top, segmentation.position.x_px - mask.left)
        )
        return Patch(mask.top, mask.left, head_mask if self._is_head else mask.values & ~head_mask)


class ProbabilityFrames(LabelFrames):
    """Each pixel's posterior probability of lying in a spine, as float32.

    Parameters
    ----------
    project : Project
        Supplies the segmentations. A mask with no probability map, such as a drawn one, has probability 1.
    """

    def __init__(self, project: Project) -> None:
        super().__init__(project.series, project.state)
        self._project = project
        self.dtype = np.dtype(np.float32)

    def read_plane(self, index: int, z: int) -> Array:
        """Return the YX probabilities of slice `z` of frame `index`."""
        grid = self._project.series.grid
        image = np.zeros(self.shape[-2:], self.dtype)
        grid_pixels = np.zeros(np.ceil(grid.axis_zooms * image.shape).astype(int) + 1, np.float32)
        for segmentation in self.state.get_frame_segmentations(index).values():
            if (mask := segmentation.get_slice_mask(z)) and segmentation.probability_map:
                segmentation.probability_map.add_to(grid_pixels, 1 / 255)
            elif mask:
                mask.paint_label(image, 1)
        probabilities = warp_affine(grid_pixels, grid.get_patch_affine(Patch(0, 0, image)), image.shape, np.nan)
        return np.asarray(np.minimum(image + probabilities, 1))
