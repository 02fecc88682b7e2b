"""Dendrites as a forest of 3D centre lines, in the node-and-parent form of an SWC file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, dijkstra
from scipy.spatial import KDTree

from spinetrace.core.numerics.compiled import Array

NODE_SPACING_UM = 0.5
"""Between the nodes of a traced centre line."""
DEPTH_WEIGHT = 0.4
"""Of an axial distance in a search for the nearest point: the ratio of the lateral to the axial width of the PSF."""
COORDINATE_DECIMALS = 3
"""Coordinates are whole nanometres, so that a text file reproduces them exactly."""
MAX_TREE_LENGTH_UM = 500_000
"""Of a tree in a file: far more than the dendrites of a neuron. It limits the number of nodes after subdivision."""
_SAMPLE_SPACING_UM = 0.1  # the resolution of `DendriteTree.locate_points`


class Branch(NamedTuple):
    """An unbranched section of a tree, from a root or a fork to the next fork or an end.

    Attributes
    ----------
    number : int
        From 1: the longest tree first, and in each tree depth first, into the longer subtree at each fork.
    tree_number : int
        Its connected tree, from 1 in order of decreasing length.
    parent_number : int
        The branch that ends where this one starts, or 0 if it starts at a root.
    order : int
        1 for a branch that starts at a root, and 1 more after each fork.
    node_indices : (n,) int
        Its nodes, away from the root. The first is the root or the fork, which other branches may share.
    length_um : float
        The 3D path length.
    """

    number: int
    tree_number: int
    parent_number: int
    order: int
    node_indices: Array
    length_um: float


class TreeLocations(NamedTuple):
    """Points on the centre lines of a `DendriteTree`. Each attribute has one row for each point.

    Attributes
    ----------
    node_indices : (n,) int
        The distal node of the edge that the point is on.
    path_distances_um : (n,) float
        Along the tree from its root.
    points_um : (n, 3) float
        z, y and x.
    distances_um : (n,) float
        From the query point, with z weighted by `DEPTH_WEIGHT`.
    """

    node_indices: Array
    path_distances_um: Array
    points_um: Array
    distances_um: Array


@dataclass(frozen=True, eq=False)
class DendriteTree:
    """The centre lines of all dendrites of a series: one or more connected trees, each with a root. Immutable.

    Attributes
    ----------
    points_um : (n, 3) float64
        z, y and x of each node, from the centre of the image's first voxel. z is 0 for single planes.
    radii_um : (n,) float64
        The shaft's radius at each node.
    parent_indices : (n,) int
        The next node towards the root, which has a lower index. -1 for a root.
    voxel_size_um : tuple of float
        The z step, pixel height and pixel width that convert `points_um` to slices and pixels.
    frame : int
        The frame that the coordinates refer to.
    """

    points_um: Array
    radii_um: Array
    parent_indices: Array
    voxel_size_um: tuple[float, float, float]
    frame: int = 0

    @classmethod
    def create_empty(cls, voxel_size_um: tuple[float, float, float], frame: int = 0) -> Self:
        """Return a tree with no node."""
        return cls(np.empty((0, 3)), np.empty(0), np.empty(0, int), voxel_size_um, frame)

    def replace_graph(self, points_um: Array, radii_um: Array, edges: Array, root_candidates: Sequence[int]) -> Self:
        """Return a tree in the same coordinate system, made of an undirected acyclic graph.

        Parameters
        ----------
        points_um, radii_um : (n, 3) and (n,) float
            The nodes, in any order. Those with no edge are dropped.
        edges : (m, 2) int
            Pairs of node indices.
        root_candidates : sequence of int
            Each connected component is rooted at the first of these that it contains, or else at its first node.
        """
        if not len(edges):
            return self.create_empty(self.voxel_size_um, self.frame)
        node_count = len(points_um)
        first_nodes, second_nodes = np.asarray(edges, np.int32).T
        graph = sparse.csr_array((np.ones(len(edges)), (first_nodes, second_nodes)), (node_count, node_count))
        components = connected_components(graph, directed=False)[1]
        candidates = np.r_[np.asarray(root_candidates, int), np.arange(node_count)]
        roots = candidates[np.unique(components[candidates], return_index=True)[1]]
        depths, parents, _ = dijkstra(graph, directed=False, indices=roots, return_predecessors=True, min_only=True)
        order = np.lexsort((depths, components))
        order = order[np.bincount(components)[components[order]] > 1]
        new_indices = np.full(node_count + 1, -1)
        new_indices[order] = np.arange(len(order))
        return replace(
            self,
            points_um=points_um[order].round(COORDINATE_DECIMALS),
            radii_um=radii_um[order].round(COORDINATE_DECIMALS),
            parent_indices=new_indices[np.maximum(parents[order], -1)],
        )

    @property
    def points_px(self) -> Array:
        """(n, 3): the nodes in slices and pixels of `frame`."""
        return np.asarray(self.points_um / self.voxel_size_um)

    @property
    def root_indices(self) -> Array:
        """The root node of each connected tree, by tree number."""
        roots = [int(branch.node_indices[0]) for branch in self.branches.values() if branch.order == 1]
        return np.array(list(dict.fromkeys(roots)), int)

    @property
    def edges(self) -> Array:
        """(m, 2) int: each node that has a parent, followed by that parent."""
        children = np.flatnonzero(self.parent_indices >= 0)
        return np.column_stack([children, self.parent_indices[children]])

    @property
    def length_um(self) -> float:
        """The total 3D length of all branches."""
        return float(self.edge_lengths_um.sum())

    @cached_property
    def degrees(self) -> Array:
        """(n,) int: the number of edges at each node, which is 1 at an end and 3 or more at a fork."""
        return np.bincount(self.edges.ravel(), minlength=len(self.points_um))

    @cached_property
    def edge_lengths_um(self) -> Array:
        """(n,): the distance from each node to its parent, and 0 for a root."""
        lengths_um = np.linalg.norm(self.points_um - self.points_um[self.parent_indices], axis=1)
        return np.where(self.parent_indices >= 0, lengths_um, 0.0)

    @cached_property
    def path_distances_um(self) -> Array:
        """(n,): the distance of each node from its root, along the tree."""
        distances_um = self.edge_lengths_um.tolist()
        for node, parent in self.edges.tolist():
            distances_um[node] += distances_um[parent]
        return np.array(distances_um)

    @cached_property
    def branches(self) -> dict[int, Branch]:
        """The branches by number, in ascending order."""
        subtree_lengths_um = self.edge_lengths_um.tolist()
        children: list[list[int]] = [[] for _ in subtree_lengths_um]
        for node, parent in self.edges[::-1].tolist():
            subtree_lengths_um[parent] += subtree_lengths_um[node]
            children[parent].append(node)
        get_length = subtree_lengths_um.__getitem__
        roots = sorted(np.flatnonzero(self.parent_indices < 0).tolist(), key=get_length, reverse=True)
        branches: dict[int, Branch] = {}
        for tree_number, root in enumerate(roots, 1):
            stack = [([root, child], 0) for child in sorted(children[root], key=get_length)]
            while stack:
                nodes, parent_number = stack.pop()
                while len(children[nodes[-1]]) == 1:
                    nodes += children[nodes[-1]]
                number = len(branches) + 1
                order = branches[parent_number].order + 1 if parent_number else 1
                length_um = float(self.edge_lengths_um[nodes[1:]].sum())
                branches[number] = Branch(number, tree_number, parent_number, order, np.array(nodes), length_um)
                stack += [([nodes[-1], child], number) for child in sorted(children[nodes[-1]], key=get_length)]
        return branches

    @cached_property
    def branch_numbers(self) -> Array:
        """(n,) int: the branch of each node. A fork belongs to the branch that ends at it, and a root to its first."""
        numbers = np.zeros(len(self.points_um), int)
        for branch in reversed(self.branches.values()):
            numbers[branch.node_indices] = branch.number
        return numbers

    @cached_property
    def tree_numbers(self) -> Array:
        """(n,) int: the connected tree of each node."""
        return np.array([0, *(branch.tree_number for branch in self.branches.values())])[self.branch_numbers]

    def get_centre_line(self, number: int) -> Array:
        """Return (n, 4): z, y, x and radius in µm along the branch `number`, away from the root."""
        nodes = self.branches[number].node_indices
        return np.column_stack([self.points_um[nodes], self.radii_um[nodes]])

    def has_same_branches(self, other: DendriteTree) -> bool:
        """Return whether `other` has exactly the same centre lines under the same numbers."""
        return self.branches.keys() == other.branches.keys() and all(
            np.array_equal(self.get_centre_line(number), other.get_centre_line(number)) for number in self.branches
        )

    def locate_points(self, points_um: Array) -> TreeLocations:
        """Find the nearest point of the centre lines to each query point. The tree must have a branch.

        Parameters
        ----------
        points_um : (n, 3) float
            z, y and x in the tree's frame.
        """
        samples, search_tree = self._samples
        distances_um, indices = search_tree.query(points_um * [DEPTH_WEIGHT, 1, 1])
        return TreeLocations(*(values[indices] for values in samples))._replace(distances_um=distances_um)

    def sample_edges(self, spacing_um: float) -> TreeLocations:
        """Return the midpoints of the intervals of at most `spacing_um` that divide each edge evenly."""
        children, parents = self.edges.T
        counts = np.maximum(np.ceil(self.edge_lengths_um[children] / spacing_um), 1).astype(int)
        ranks = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        fractions = (ranks + 0.5) / counts.repeat(counts)
        children, parents = children.repeat(counts), parents.repeat(counts)
        points_um = self.points_um[parents] + fractions[:, None] * (self.points_um[children] - self.points_um[parents])
        path_distances_um = self.path_distances_um[parents] + fractions * self.edge_lengths_um[children]
        return TreeLocations(children, path_distances_um, points_um, np.zeros(len(children)))

    def apply_calibration(self, voxel_size_um: tuple[float, float, float]) -> Self:
        """Return the tree on the same voxels of an image whose voxel size is now `voxel_size_um`."""
        if voxel_size_um == self.voxel_size_um:
            return self
        factors = np.divide(voxel_size_um, self.voxel_size_um)
        return replace(
            self,
            points_um=(self.points_um * factors).round(COORDINATE_DECIMALS),
            radii_um=(self.radii_um * factors[1:].mean()).round(COORDINATE_DECIMALS),
            voxel_size_um=voxel_size_um,
        )

    @cached_property
    def _samples(self) -> tuple[TreeLocations, KDTree]:
        samples = self.sample_edges(_SAMPLE_SPACING_UM)
        return samples, KDTree(samples.points_um * [DEPTH_WEIGHT, 1, 1])


def compute_arc_lengths(points: Array) -> Array:
    """Return (n,): the distance along the polyline `points` (n, dimensions) from its first point."""
    return np.asarray(np.r_[0, np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum()])


def resample_line(line: Array, spacing_um: float = NODE_SPACING_UM) -> Array:
    """Resample a centre line at even intervals, keeping its ends.

    Parameters
    ----------
    line : (n, 3 or more) float
        z, y and x in µm. Further columns, such as the radius, are interpolated too.
    spacing_um : float
        The longest interval.
    """
    arc_lengths_um = compute_arc_lengths(line[:, :3])
    positions_um = np.linspace(0, arc_lengths_um[-1], int(arc_lengths_um[-1] / spacing_um) + 2)
    return np.column_stack([np.interp(positions_um, arc_lengths_um, values) for values in line.T])
