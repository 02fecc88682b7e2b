"""Topological operations on a `DendriteTree`. Each returns a new tree."""

import numpy as np

from spinetrace.core.dendrite.tree import DEPTH_WEIGHT, NODE_SPACING_UM, DendriteTree
from spinetrace.core.numerics.compiled import Array

SNAP_DISTANCE_UM = 1.5
"""Along a branch: a point this near to a fork or an end snaps to it, so that no stub of a branch is left."""


def find_nearest_node(
    tree: DendriteTree, point_um: Array, is_candidate: Array | None = None, depth_weight: float = DEPTH_WEIGHT
) -> tuple[int, float]:
    """Return the index of the node nearest to a point, and its distance in µm.

    Parameters
    ----------
    tree : DendriteTree
        With at least one node.
    point_um : (3,) float
        z, y and x.
    is_candidate : (n,) bool, optional
        The nodes to search. By default all.
    depth_weight : float
        Factor on the distance along z.
    """
    distances_um = np.linalg.norm((tree.points_um - point_um) * [depth_weight, 1, 1], axis=1)
    if is_candidate is not None:
        distances_um[~is_candidate] = np.inf
    return int(distances_um.argmin()), float(distances_um.min())


def snap_to_branch_end(tree: DendriteTree, node: int) -> int:
    """Return the nearer end of the branch of `node` if it is within `SNAP_DISTANCE_UM`, or else `node`."""
    ends = tree.branches[tree.branch_numbers[node]].node_indices[[0, -1]]
    distances_um = np.abs(tree.path_distances_um[ends] - tree.path_distances_um[node])
    return int(ends[distances_um.argmin()]) if distances_um.min() < SNAP_DISTANCE_UM else node


def move_root(tree: DendriteTree, node: int) -> DendriteTree:
    """Return `tree` with `node` as the root of its connected tree."""
    return tree.replace_graph(tree.points_um, tree.radii_um, tree.edges, [node, *tree.root_indices])


def remove_branch(tree: DendriteTree, number: int) -> DendriteTree:
    """Return `tree` without the branch `number`. The branches beyond it become a tree that is rooted at their fork."""
    edges = tree.edges
    # Parents precede their children, so the first node of a detached subtree is its most proximal one.
    is_kept = tree.branch_numbers[edges[:, 0]] != number
    return tree.replace_graph(tree.points_um, tree.radii_um, edges[is_kept], [])


def detach_edge(tree: DendriteTree, edge_node: int, shared_node: int) -> DendriteTree:
    """Disconnect an edge from one of its nodes. The edge gets a copy of that node, so the total length is preserved.

    Parameters
    ----------
    tree : DendriteTree
    edge_node : int
        The distal node of the edge.
    shared_node : int
        `edge_node` or its parent. The distal one of the two resulting trees is rooted there.
    """
    copy_index = len(tree.points_um)
    edges = tree.edges
    edges[(edges[:, :1] == edge_node) & (edges == shared_node)] = copy_index
    nodes = np.r_[np.arange(copy_index), shared_node]
    roots = [*tree.root_indices, shared_node, copy_index]
    return tree.replace_graph(tree.points_um[nodes], tree.radii_um[nodes], edges, roots)


def insert_line(tree: DendriteTree, line: Array, start_node: int | None, end_node: int | None) -> DendriteTree:
    """Add a centre line. Where it connects two trees, the longer one keeps its root.

    Parameters
    ----------
    tree : DendriteTree
    line : (n, 4) float
        z, y, x and radius of the new nodes, in µm. It may be empty if both nodes are given.
    start_node, end_node : int or None
        The nodes that its first and last point are connected to, which must be in different trees. With neither, the
        line is a new tree that is rooted at its first point.
    """
    new_nodes = (len(tree.points_um) + np.arange(len(line))).tolist()
    chain = [node for node in (start_node, *new_nodes, end_node) if node is not None]
    edges = np.vstack([tree.edges, np.column_stack([chain[:-1], chain[1:]])])
    points_um = np.vstack([tree.points_um, line[:, :3]])
    radii_um = np.r_[tree.radii_um, line[:, 3]]
    return merge_coincident_nodes(tree.replace_graph(points_um, radii_um, edges, tree.root_indices.tolist()))


def merge_coincident_nodes(tree: DendriteTree) -> DendriteTree:
    """Return `tree` with each edge of zero length contracted."""
    representatives = np.arange(len(tree.points_um))
    edges = tree.edges
    is_zero_length = tree.edge_lengths_um[edges[:, 0]] == 0
    if not is_zero_length.any():
        return tree
    for node, parent in edges[is_zero_length].tolist():
        representatives[node] = representatives[parent]
    return tree.replace_graph(tree.points_um, tree.radii_um, representatives[edges[~is_zero_length]], [])


def subdivide_edges(tree: DendriteTree) -> DendriteTree:
    """Return `tree` with nodes inserted on each edge that is longer than `NODE_SPACING_UM`."""
    children, parents = tree.edges.T
    # The tolerance skips an edge that only the rounding of its coordinates made too long.
    counts = (0.99 * tree.edge_lengths_um[children] / NODE_SPACING_UM).astype(int)
    if not counts.any():
        return tree
    first_indices = len(tree.points_um) + counts.cumsum() - counts
    new_nodes = len(tree.points_um) + np.arange(counts.sum())
    ranks = new_nodes - first_indices.repeat(counts)
    fractions = ((ranks + 1) / (counts + 1).repeat(counts))[:, None]
    values = np.column_stack([tree.points_um, tree.radii_um])
    new_values = (1 - fractions) * values[parents.repeat(counts)] + fractions * values[children.repeat(counts)]
    values = np.vstack([values, new_values])
    edges = np.column_stack(
        [
            np.r_[children, new_nodes],
            np.r_[
                np.where(counts > 0, first_indices + counts - 1, parents),
                np.where(ranks > 0, new_nodes - 1, parents.repeat(counts)),
            ],
        ]
    )
    return tree.replace_graph(values[:, :3], values[:, 3], edges, tree.root_indices.tolist())


def select_nodes(tree: DendriteTree, is_selected: Array) -> DendriteTree:
    """Return the nodes where `is_selected` (n,) is True. Each connected subtree is rooted at its most proximal node."""
    if is_selected.all():
        return tree
    edges = tree.edges
    return tree.replace_graph(tree.points_um, tree.radii_um, edges[is_selected[edges].all(1)], [])
