"""The geometry and the colours of the dendrites and their spines in one frame, for the viewer and the figure."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from spinetrace.analysis.results import Result
from spinetrace.core.dendrite.tree import Branch
from spinetrace.core.frames.tree_mapping import transform_nodes
from spinetrace.core.numerics.compiled import Array
from spinetrace.plotting.overlays import get_spine_colour
from spinetrace.plotting.spine_colours import Colour


def get_branch_colour(number: int) -> Colour:
    """Return the colour of the branch or the tree `number`, which its spines have when coloured by that column."""
    return get_spine_colour(number)


@dataclass(frozen=True)
class DendriteScene:
    """The tree and the spines in the coordinates of one frame.

    Attributes
    ----------
    result : Result
        The measured project.
    frame : int
        The frame's index.
    nodes_px : (nodes, 3) float
        The nodes of `result.tree`, in slices and pixels of `frame`.
    spines : DataFrame
        The frame's rows of the measurements table whose spine is present and not excluded.
    """

    result: Result
    frame: int
    nodes_px: Array
    spines: pd.DataFrame

    @classmethod
    def from_result(cls, result: Result, frame: int) -> Self:
        """Register the tree of `result`, whose objects must be spines, to `frame`."""
        assert result.series_model
        table = result.measurements
        spines = table[(table.frame == frame) & (table.state == "present") & table.excluded.isna()]
        return cls(result, frame, transform_nodes(result.series_model, result.tree, frame), spines)

    @property
    def branches(self) -> dict[int, Branch]:
        """The branches by number. Empty in a frame that is not registered to the tree's."""
        return self.result.tree.branches if np.isfinite(self.nodes_px).all() else {}

    @property
    def roots_px(self) -> Array:
        """(roots, 3): the root of each connected tree of `branches`."""
        return np.asarray(self.nodes_px[self.result.tree.root_indices] if self.branches else np.empty((0, 3)))

    def get_heads(self, spines: Iterable[int]) -> Array:
        """Return (n, 2): y and x of the heads of `spines` in the corrected image. The table's refer to the source."""
        segmentations = self.result.state.segmentations
        return np.reshape([segmentations[spine, self.frame].position.yx_px for spine in spines], (-1, 2))

    def interpolate_points(self, branch: Branch, path_distances_um: Array) -> Array:
        """Return (n, 3): the slices and pixels of the points of `branch` at `path_distances_um` from the root."""
        node_distances_um = self.result.tree.path_distances_um[branch.node_indices]
        coordinates = self.nodes_px[branch.node_indices].T
        return np.column_stack([np.interp(path_distances_um, node_distances_um, values) for values in coordinates])

    def get_midpoint(self, branch: Branch) -> Array:
        """Return (3,): the slice and the pixel halfway along `branch`."""
        start_um = self.result.tree.path_distances_um[branch.node_indices[:1]]
        return np.asarray(self.interpolate_points(branch, start_um + branch.length_um / 2)[0])
