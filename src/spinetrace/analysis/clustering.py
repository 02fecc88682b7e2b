"""Nearest-neighbour distances along a tree, and a permutation test of clustering on it."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from spinetrace.core.dendrite.tree import DendriteTree
from spinetrace.core.numerics.compiled import Array

PERMUTATION_COUNT = 1999
"""Random subsets in a test, so the smallest p-value is 0.0005. With no more subsets than this, all are enumerated."""
_TIE_TOLERANCE_UM = 1e-6  # sums of the same distances in another order differ by rounding
_MAX_BATCH_ELEMENTS = 2_000_000  # nodes × subsets in one pass: limits the memory to about 100 MB


@dataclass(frozen=True)
class SpineGraph:
    """A forest whose nodes are the attachment points of spines and the junctions between them.

    Attributes
    ----------
    parent_indices : (nodes,) int
        Each node's parent, which precedes it, or -1 for a root.
    edge_lengths_um : (nodes,) float
        The path length to the parent.
    spine_nodes : (spines,) int
        The node of each spine. Spines at one position have separate nodes, joined by an edge of length 0.
    """

    parent_indices: Array
    edge_lengths_um: Array
    spine_nodes: Array

    @classmethod
    def from_tree(cls, tree: DendriteTree, branch_numbers: Array, path_distances_um: Array) -> SpineGraph:
        """Return the graph of some spines, which has only the branches between them and their roots.

        Parameters
        ----------
        tree : DendriteTree
            The dendrites.
        branch_numbers, path_distances_um : (spines,) int and float
            Each spine's branch, and its distance from the root.
        """
        spines_by_branch: dict[int, list[int]] = defaultdict(list)
        for spine_index in np.argsort(path_distances_um, kind="stable").tolist():
            spines_by_branch[int(branch_numbers[spine_index])].append(spine_index)
        required_numbers: set[int] = set()
        for number in spines_by_branch:
            while number and number not in required_numbers:
                required_numbers.add(number)
                number = tree.branches[number].parent_number
        parents: list[int] = []
        distances_um: list[float] = []
        spine_nodes = np.zeros(len(branch_numbers), int)
        junction_nodes: dict[int, int] = {}  # by the index of the tree's node

        def add_node(parent: int, distance_um: float) -> int:
            """Append a node at `distance_um` from the root, and return its index."""
            parents.append(parent)
            distances_um.append(max(distance_um, distances_um[parent]) if parent >= 0 else distance_um)
            return len(parents) - 1

        for number in sorted(required_numbers):  # a parent has a lower number than its children
            start, end = tree.branches[number].node_indices[[0, -1]].tolist()
            if start not in junction_nodes:
                junction_nodes[start] = add_node(-1, 0.0)
            node = junction_nodes[start]
            for spine_index in spines_by_branch[number]:
                node = add_node(node, path_distances_um[spine_index])
                spine_nodes[spine_index] = node
            junction_nodes[end] = add_node(node, tree.path_distances_um[end])
        parent_indices = np.array(parents, int)
        edge_lengths_um = np.where(parent_indices >= 0, distances_um - np.array(distances_um)[parent_indices], 0)
        return cls(parent_indices, edge_lengths_um, spine_nodes)

    def compute_nearest_distances(self, is_member: Array) -> Array:
        """Compute the path distance from each spine to the nearest other member of each subset.

        Dynamic programming from the leaves to the roots and back takes linear time.

        Parameters
        ----------
        is_member : (spines, subsets) bool
            The subsets, one in each column.

        Returns
        -------
        (spines, subsets) float
            In µm. Infinite where no other member is connected to the spine.
        """
        shape = len(self.parent_indices), is_member.shape[1]
        to_self, to_descendant, second_to_descendant, from_parent, to_outside = np.full((5, *shape), np.inf)
        to_self[self.spine_nodes] = np.where(is_member, 0, np.inf)
        edges = [(node, parent) for node, parent in enumerate(self.parent_indices.tolist()) if parent >= 0]
        for node, parent in reversed(edges):
            from_parent[node] = self.edge_lengths_um[node] + np.minimum(to_self[node], to_descendant[node])
            runner_up = np.maximum(to_descendant[parent], from_parent[node])
            second_to_descendant[parent] = np.minimum(second_to_descendant[parent], runner_up)
            to_descendant[parent] = np.minimum(to_descendant[parent], from_parent[node])
        for node, parent in edges:
            is_nearest_child = from_parent[node] == to_descendant[parent]
            to_sibling = np.where(is_nearest_child, second_to_descendant[parent], to_descendant[parent])
            to_ancestor = np.minimum(to_self[parent], to_outside[parent])
            to_outside[node] = self.edge_lengths_um[node] + np.minimum(to_ancestor, to_sibling)
        return np.asarray(np.minimum(to_descendant, to_outside)[self.spine_nodes])


class ClusteringTest(NamedTuple):
    """The result of `run_clustering_test`. All but the count are NaN if no test is possible.

    Attributes
    ----------
    observed_um : float
        The mean distance from a selected spine to the nearest other selected spine.
    expected_um : float
        The mean of that statistic over the permutations.
    p_value : float
        One-sided: the probability of a statistic at most as large as the observed one.
    permutation_count : int
        The number of subsets that were compared.
    """

    observed_um: float = math.nan
    expected_um: float = math.nan
    p_value: float = math.nan
    permutation_count: int = 0


def run_clustering_test(
    graph: SpineGraph, branch_numbers: Array, is_selected: Array, rng: np.random.Generator
) -> ClusteringTest:
    """Test whether the selected spines are closer together than equally many spines drawn from the same branches.

    The positions stay fixed and the labels are permuted within each branch, so neither an uneven density of spines nor
    a branch with more events is taken for clustering. Ties count against clustering, and a sampled p-value includes
    the observed subset (Phipson and Smyth, 2010).

    Parameters
    ----------
    graph : SpineGraph
        The candidate spines of one connected tree.
    branch_numbers : (spines,) int
        The strata of the permutation.
    is_selected : (spines,) bool
        A test needs at least two selected spines, and an unselected one on a branch with a selected one.
    rng : numpy.random.Generator
        Draws the subsets if there are more than `PERMUTATION_COUNT`.
    """
    strata = [np.flatnonzero(branch_numbers == number) for number in np.unique(branch_numbers[is_selected])]
    subset_count = math.prod(math.comb(len(indices), int(is_selected[indices].sum())) for indices in strata)
    if is_selected.sum() < 2 or subset_count < 2:
        return ClusteringTest()
    is_exact = subset_count <= PERMUTATION_COUNT
    subsets = np.zeros((min(subset_count, PERMUTATION_COUNT), len(is_selected)), bool)
    if is_exact:
        choices = product(*(combinations(indices, is_selected[indices].sum()) for indices in strata))
        np.put_along_axis(subsets, np.array([np.concatenate(choice) for choice in choices]), True, axis=1)
    else:
        for indices in strata:
            subsets[:, indices] = rng.permuted(np.tile(is_selected[indices], (len(subsets), 1)), axis=1)
    statistics_um = _compute_mean_nearest_distances(graph, np.vstack([is_selected, subsets]))
    observed_um = statistics_um[0]
    null_distribution_um = statistics_um[1:] if is_exact else statistics_um
    p_value = np.mean(null_distribution_um <= observed_um + _TIE_TOLERANCE_UM)
    return ClusteringTest(float(observed_um), float(statistics_um[1:].mean()), float(p_value), len(subsets))


def _compute_mean_nearest_distances(graph: SpineGraph, subsets: Array) -> Array:
    """Return the mean nearest-neighbour distance in µm within each row of `subsets`, (subsets, spines) bool."""
    batch_count = math.ceil(len(subsets) * len(graph.parent_indices) / _MAX_BATCH_ELEMENTS)
    batches = np.array_split(subsets.T, batch_count, axis=1)
    return np.concatenate([graph.compute_nearest_distances(batch).mean(axis=0, where=batch) for batch in batches])
