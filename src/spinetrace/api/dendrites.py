"""Corrections to a project's dendrite tree, for Python and for the command line."""

from pathlib import Path

import pandas as pd

from spinetrace.api.inputs import AnyPath
from spinetrace.api.project_editor import ProjectEditor
from spinetrace.core.dendrite.tree import DendriteTree
from spinetrace.core.frames.tree_mapping import get_reference_frame
from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import Seed
from spinetrace.io.swc import read_swc
from spinetrace.project import tree_edits


class Dendrites(ProjectEditor):
    """Corrects the dendrite tree of a project. Create an instance with `open`.

    Positions are in pixels and slices of the first frame. A z is needed only to choose among dendrites that cross.
    Each action is one step for `undo`, and raises `InputError` if an argument is invalid. Any action may renumber the
    branches.
    """

    ACTIONS = ("add", "cut", "join", "delete", "root", "reset")

    @property
    def tree(self) -> DendriteTree:
        """The centre lines, with their `branches` by number."""
        return tree_edits.get_tree(self.project)

    def list_branches(self) -> pd.DataFrame:
        """Return a row for each branch.

        Returns
        -------
        pd.DataFrame
            The columns are ``branch``, ``tree``, ``parent_branch``, ``length`` in µm, and the position of each end:
            ``start_y``, ``start_x`` and ``start_z`` nearer to the root, then ``end_y``, ``end_x`` and ``end_z``.
        """
        tree = self.tree
        rows = []
        for number, branch in tree.branches.items():
            start, end = (
                self.project.series.convert_to_source(tree.frame, Position(*point_px)).to_yx()
                for point_px in tree.points_px[branch.node_indices[[0, -1]]].tolist()
            )
            rows.append((number, branch.tree_number, branch.parent_number or None, branch.length_um, *start, *end))
        position_names = [f"{end}_{axis}" for end in ("start", "end") for axis in "yxz"]
        table = pd.DataFrame(rows, columns=["branch", "tree", "parent_branch", "length", *position_names])
        return table.astype({"parent_branch": "Int64"}).round(2)

    def add(
        self, y: float, x: float, other_y: float, other_x: float, z: float | None = None, other_z: float | None = None
    ) -> None:
        """Add a branch along the brightest path between its two ends. Where it meets the tree, it forks from it.

        Parameters
        ----------
        y, x, z : float
            One end.
        other_y, other_x, other_z : float
            The other end.
        """
        tree_edits.add_branch(self.project, self._make_point(y, x, z), self._make_point(other_y, other_x, other_z))

    def cut(self, y: float, x: float, z: float | None = None) -> None:
        """Split a tree in two.

        Parameters
        ----------
        y, x, z : float
            A point on a branch. Beside a fork, that branch is detached from the fork.
        """
        tree_edits.cut_branch(self.project, self._make_point(y, x, z))

    def join(
        self, y: float, x: float, other_y: float, other_x: float, z: float | None = None, other_z: float | None = None
    ) -> None:
        """Connect two trees, of which the longer keeps its root.

        Parameters
        ----------
        y, x, z : float
            A point on one tree.
        other_y, other_x, other_z : float
            A point on the other.
        """
        tree_edits.join_branches(self.project, self._make_point(y, x, z), self._make_point(other_y, other_x, other_z))

    def delete(self, branch: int) -> None:
        """Remove a branch. Its spines keep their measurements, but are not counted.

        Parameters
        ----------
        branch : int
            The branch number.
        """
        tree_edits.delete_branch(self.project, branch)

    def root(self, y: float, x: float, z: float | None = None) -> None:
        """Set the point of a tree from which path distances are measured.

        Parameters
        ----------
        y, x, z : float
            A point on a branch, usually the end that is nearest to the soma.
        """
        tree_edits.set_root(self.project, self._make_point(y, x, z))

    def reset(self) -> None:
        """Restore the automatic tree."""
        tree_edits.reset_tree(self.project)

    def load_swc(self, swc: AnyPath) -> None:
        """Replace the tree with a tracing.

        Parameters
        ----------
        swc : AnyPath
            An SWC file in µm. No export may replace it.
        """
        tree_edits.set_tracing(self.project, read_swc(Path(swc)))
        self._input_paths.append(Path(swc))

    def _make_point(self, y: float, x: float, z: float | None) -> Seed:
        frame = get_reference_frame(self.project.series_model) if self.project.object_kind.is_spine else 0
        return self._make_seed(frame, y, x, z)
