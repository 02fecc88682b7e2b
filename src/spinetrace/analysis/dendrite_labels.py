"""The shafts of a dendrite tree as label images, which are rendered on demand."""

import numpy as np

from spinetrace.analysis.label_frames import LabelFrames
from spinetrace.core.dendrite.tree import DendriteTree
from spinetrace.core.frames.series_model import SeriesModel
from spinetrace.core.frames.tree_mapping import transform_points
from spinetrace.core.image.frame_stack import FrameStack
from spinetrace.core.numerics.compiled import Array

_SAMPLE_SPACING_UM = 0.2  # between the ellipsoids whose union is a shaft
_MAX_RADIUS_UM = 3.0  # a tracing's soma node must not fill the image
_MIN_RADIUS_VOXELS = 0.75  # along each axis, so that a thin shaft has no gap


class DendriteLabelFrames(FrameStack):
    """A lazy TYX or TZYX uint16 array whose values are branch numbers, with 0 for the background.

    Each shaft is a tube of the tree's radius, and follows the motion of the tissue from frame to frame. The
    labels lie on the pixels of the source.

    Parameters
    ----------
    series_model : SeriesModel
        Gives the shape, and the registration.
    tree : DendriteTree
        The centre lines.
    spine_labels : LabelFrames
        The voxels that are labelled there are set to 0.
    """

    def __init__(self, series_model: SeriesModel, tree: DendriteTree, spine_labels: LabelFrames) -> None:
        super().__init__(series_model.series.source_shape, np.uint16)
        self._series_model = series_model
        self._tree = tree
        self._spine_labels = spine_labels
        samples = tree.sample_edges(_SAMPLE_SPACING_UM)
        self._points_um = samples.points_um
        self._branch_numbers = tree.branch_numbers[samples.node_indices]
        radii_um = tree.radii_um[samples.node_indices, None].clip(max=_MAX_RADIUS_UM)
        self._radii_px = np.maximum(radii_um / tree.voxel_size_um, _MIN_RADIUS_VOXELS)

    def read_frame(self, index: int) -> Array:
        """Return the labels of frame `index`, as YX or ZYX."""
        if self.ndim == 3:
            return self.read_plane(index, 0)
        return np.stack([self.read_plane(index, z) for z in range(self.shape[1])])

    def read_plane(self, index: int, z: int) -> Array:
        """Render the labels of one plane. Where shafts overlap, the nearer centre line wins.

        Parameters
        ----------
        index, z : int
            The indices of the frame and of the slice.
        """
        points_um = transform_points(self._series_model, self._points_um, self._tree.frame, index)
        centres_px = points_um / self._tree.voxel_size_um
        labels = np.zeros(self.shape[-2:], self.dtype)
        squared_distances = np.ones(labels.shape, np.float32)  # in units of the radius
        axial_terms = ((centres_px[:, 0] - z) / self._radii_px[:, 0]) ** 2
        for sample in np.flatnonzero(axial_terms < 1):
            centre, radii = centres_px[sample, 1:], self._radii_px[sample, 1:]
            (top, left), (bottom, right) = np.ceil([centre - radii, centre + radii]).clip(0, labels.shape).astype(int)
            rows, columns = np.ogrid[top:bottom, left:right]
            terms = axial_terms[sample] + ((rows - centre[0]) / radii[0]) ** 2 + ((columns - centre[1]) / radii[1]) ** 2
            window = np.s_[top:bottom, left:right]
            labels[window][terms < squared_distances[window]] = self._branch_numbers[sample]
            np.minimum(squared_distances[window], terms, out=squared_distances[window], casting="same_kind")
        labels = self._series_model.series.corrector.get_correction(index).map_labels(labels, z, to_source=True)
        labels[self._spine_labels.read_plane(index, z) > 0] = 0
        return labels
