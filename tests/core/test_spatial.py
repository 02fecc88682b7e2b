"""Distances, density and clustering along the dendrite tree."""

import runpy
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.sparse.csgraph import shortest_path

from spinetrace.analysis.clustering import SpineGraph, run_clustering_test
from spinetrace.analysis.spatial import build_clustering_table, build_profile_table, compute_neighbour_distances
from spinetrace.core.measure.experiment import Experiment

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "clustering.py"))
STATES = {"+": "present", "-": "absent", "?": "unobservable"}


def build_tree(nodes_um, edges):
    return BENCHMARK["build_tree"](BENCHMARK["Condition"](nodes_um, edges))


STRAIGHT_TREE = build_tree([(0, 0), (0, 60)], [(0, 1)])
# Branch 1 is 10 µm long. It forks into branch 2, of 23 µm, and branch 3, of 15 µm.
FORKED_TREE = build_tree([(0, 0), (0, 10), (0, 33), (15, 10)], [(0, 1), (1, 2), (1, 3)])


def build_measurements(spines):
    """Return a table from a (branch, path distance, states) for each spine, with a symbol of `STATES` per frame."""
    rows = [
        (spine, frame, branch, distance_um, STATES[symbol], float(symbol == "+"))
        for spine, (branch, distance_um, symbols) in enumerate(spines, 1)
        for frame, symbol in enumerate(symbols)
    ]
    table = pd.DataFrame(rows, columns=["spine", "frame", "branch", "path_distance", "state", "presence"])
    volumes = table.presence.where(table.presence > 0)
    return table.assign(tree=1, dendrite=1, excluded=np.nan, edited=np.nan, volume=volumes)


def test_nearest_distances_equal_shortest_paths_on_random_trees():
    rng = np.random.default_rng(0)
    node_count = 40
    for _ in range(5):
        edges = [(node, rng.integers(max(node - 4, 0), node)) for node in range(1, node_count)]
        tree = build_tree(rng.uniform(0, 20, (node_count, 2)), edges)
        weights = np.zeros((node_count, node_count))
        weights[tuple(tree.edges.T)] = tree.edge_lengths_um[tree.edges[:, 0]]
        spine_nodes = rng.integers(0, node_count, 25)  # with repeats, and on forks
        distances_um = shortest_path(weights, directed=False)[np.ix_(spine_nodes, spine_nodes)]
        np.fill_diagonal(distances_um, np.inf)
        is_member = rng.random((25, 30)) < 0.2
        graph = SpineGraph.from_tree(tree, tree.branch_numbers[spine_nodes], tree.path_distances_um[spine_nodes])
        expected_um = np.where(is_member, distances_um[:, :, None], np.inf).min(axis=1)
        np.testing.assert_allclose(graph.compute_nearest_distances(is_member), expected_um, atol=1e-9)


def test_neighbour_is_found_across_a_fork_among_present_spines():
    table = build_measurements([(1, 2, "+++"), (2, 13, "+++"), (3, 11, "+-?"), (2, 30, "+++"), (1, 3, "+++")])
    table["excluded"] = table.spine.map({5: "axon"})
    distances_um = compute_neighbour_distances(table, FORKED_TREE).to_numpy().reshape(5, 3)
    nan = np.nan
    np.testing.assert_allclose(distances_um, [[9, 11, nan], [4, 11, nan], [4, nan, nan], [17, 17, 17], [nan] * 3])


def test_profile_divides_by_the_length_of_all_branches_in_a_bin():
    table = build_measurements([(1, 2, "++"), (2, 13, "++"), (3, 11, "+-"), (3, 19, "+?"), (2, 33, "++")])
    profile = build_profile_table(table, FORKED_TREE, True, np.array([False, True]))
    assert profile.end_distance.tolist() == [10, 20, 33] * 2
    assert profile.length.tolist() == [10, 20, 18] * 2
    assert profile.spines.tolist() == [1, 3, 1, 1, 1, 1]
    assert profile.density.tolist() == pytest.approx([0.1, 0.15, 1 / 18, 0.1, 0.075, 1 / 18], abs=1e-4)


def test_exact_p_values_are_valid_with_ties():
    branch_numbers = np.ones(9, int)
    graph = SpineGraph.from_tree(STRAIGHT_TREE, branch_numbers, 0.1 * np.arange(1, 10))
    subsets = [np.isin(np.arange(9), indices) for indices in combinations(range(9), 3)]
    p_values = np.array([run_clustering_test(graph, branch_numbers, subset, None).p_value for subset in subsets])
    assert p_values.min() == pytest.approx(7 / 84)  # the seven runs of three tie
    for p_value in np.unique(p_values):
        assert np.mean(p_values <= p_value) == pytest.approx(p_value)


def test_random_spines_are_rarely_significant_and_clustered_ones_usually():
    condition = BENCHMARK["Condition"]([(0, 0), (0, 50)], [(0, 1)], density_exponent=1.0)
    rng = np.random.default_rng(0)
    assert BENCHMARK["compute_rejection_rate"](rng, condition, False, 100) <= 0.1
    assert BENCHMARK["compute_rejection_rate"](rng, condition, True, 20) >= 0.6


def test_a_branch_with_more_gains_is_not_a_cluster():
    spines = [(2, 11 + index, "++") for index in range(22)]
    spines += [(3, 11 + index, "++" if index % 2 else "-+") for index in range(14)]
    table = build_clustering_table(build_measurements(spines), FORKED_TREE, np.arange(2), None, 0)
    assert table.set_index("event").p_value["new"] > 0.5


def test_new_and_grown_spines_are_tested_separately_and_reproducibly():
    spines = [(1, 1.5 * index, "-++" if 10 <= index < 15 else "+++") for index in range(40)]
    measurements = build_measurements(spines)
    measurements.loc[measurements.spine.isin([1, 9, 20, 30, 40]) & (measurements.frame == 2), "volume"] = 2.0

    def run_tests(experiment=None, random_seed=0):
        table = build_clustering_table(measurements, STRAIGHT_TREE, np.arange(3), experiment, random_seed)
        return table.set_index("event")

    table = run_tests()
    assert table.loc["new", ["spines", "candidates", "nearest_distance"]].tolist() == [5, 40, 1.5]
    assert 0 < table.p_value["new"] < 0.01
    assert table.loc["grown", ["spines", "candidates"]].tolist() == [5, 35]
    assert table.p_value["grown"] > 0.5
    pd.testing.assert_frame_equal(run_tests(), table)
    assert run_tests(random_seed=1).expected_distance["new"] != table.expected_distance["new"]
    assert run_tests(Experiment(2, (9,))).loc["grown", ["spines", "candidates"]].tolist() == [4, 39]


def test_no_p_value_is_given_for_a_single_new_spine_or_a_single_frame():
    measurements = build_measurements([(1, 2, "++"), (1, 5, "-+"), (1, 9, "++")])
    assert build_clustering_table(measurements, STRAIGHT_TREE, np.arange(2), None, 0).p_value.isna().all()
    assert build_clustering_table(measurements.query("frame == 0"), STRAIGHT_TREE, np.arange(1), None, 0).empty
