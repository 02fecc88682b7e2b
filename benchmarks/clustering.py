"""The false positive rate and the power of the clustering test, on spines with known positions.

At random, each spine is new with the same probability. In the clustered condition, the same number of new spines
arise in groups of three, each within 2 µm of its group's centre.
"""

import argparse
from typing import NamedTuple

import numpy as np

from spinetrace.analysis.clustering import SpineGraph, run_clustering_test
from spinetrace.core.dendrite.tree import DendriteTree

NEW_FRACTION = 0.15
CLUSTER_SIZE = 3
CLUSTER_RADIUS_UM = 2.0
SIGNIFICANCE_LEVEL = 0.05


class Condition(NamedTuple):
    """Straight branches by their end points (y, x) in µm, and how the spines are placed on them."""

    nodes_um: list[tuple[float, float]]
    edges: list[tuple[int, int]]
    resolution_um: float = 0.1
    density_exponent: float = 0.0  # the density rises with this power of the distance along a branch


FORKED_NODES_UM = [(0, 0), (0, 30), (24, 62), (-18, 54), (-18, 74), (-34, 66)]
FORKED_EDGES = [(0, 1), (1, 2), (1, 3), (3, 4), (3, 5)]
CONDITIONS = {
    "30 µm, unbranched": Condition([(0, 0), (0, 30)], [(0, 1)]),
    "80 µm, unbranched": Condition([(0, 0), (0, 80)], [(0, 1)]),
    "80 µm, uneven density": Condition([(0, 0), (0, 80)], [(0, 1)], density_exponent=1.5),
    "80 µm, positions rounded to 1 µm": Condition([(0, 0), (0, 80)], [(0, 1)], resolution_um=1.0),
    "140 µm, five branches": Condition(FORKED_NODES_UM, FORKED_EDGES),
}


def build_tree(condition):
    """Return the tree of `condition`, rooted at its first node."""
    points_um = np.insert(np.array(condition.nodes_um, float), 0, 0, axis=1)
    empty_tree = DendriteTree.create_empty((1.0, 1.0, 1.0))
    return empty_tree.replace_graph(points_um, np.ones(len(points_um)), np.array(condition.edges), [0])


def simulate_p_value(rng, tree, condition, is_clustered):
    """Place one spine per µm on average, and return the test's p-value, or NaN if no test is possible."""
    branches = list(tree.branches.values())
    lengths_um = np.array([branch.length_um for branch in branches])
    starts_um = tree.path_distances_um[[branch.node_indices[0] for branch in branches]]
    is_new = rng.random(rng.poisson(tree.length_um)) < NEW_FRACTION
    branch_indices = rng.choice(len(branches), len(is_new), p=lengths_um / lengths_um.sum())
    positions_um = lengths_um[branch_indices] * rng.power(1 + condition.density_exponent, len(is_new))
    if is_clustered:
        new_indices = np.flatnonzero(is_new)
        centre_indices = new_indices[np.arange(len(new_indices)) // CLUSTER_SIZE * CLUSTER_SIZE]
        branch_indices[new_indices] = branch_indices[centre_indices]
        offsets_um = rng.uniform(-CLUSTER_RADIUS_UM, CLUSTER_RADIUS_UM, len(new_indices))
        positions_um[new_indices] = positions_um[centre_indices] + offsets_um
    positions_um = condition.resolution_um * np.round(positions_um / condition.resolution_um)
    path_distances_um = starts_um[branch_indices] + positions_um.clip(0, lengths_um[branch_indices])
    graph = SpineGraph.from_tree(tree, branch_indices + 1, path_distances_um)
    return run_clustering_test(graph, branch_indices + 1, is_new, rng).p_value


def compute_rejection_rate(rng, condition, is_clustered, trial_count):
    """Return the fraction of the possible tests that are significant."""
    tree = build_tree(condition)
    p_values = np.array([simulate_p_value(rng, tree, condition, is_clustered) for _ in range(trial_count)])
    return np.mean(p_values[np.isfinite(p_values)] < SIGNIFICANCE_LEVEL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trial_count = parser.parse_args().trials
    print("condition: fraction with p < 0.05 at random, and when clustered")
    for index, (name, condition) in enumerate(CONDITIONS.items()):
        rng = np.random.default_rng(index)
        false_positive_rate = compute_rejection_rate(rng, condition, False, trial_count)
        power = compute_rejection_rate(rng, condition, True, trial_count // 5)
        print(f"{name}: {false_positive_rate:.3f} {power:.3f}", flush=True)
