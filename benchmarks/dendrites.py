"""Detects the spines of simulated branched dendrites, and compares the dendrites table with the truth.

Usage: python benchmarks/dendrites.py [FIRST_SEED [STACK_COUNT]]. Seeds under 300 were used in development.
"""

import sys

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import spinetrace
from spinetrace.core.dendrite.tree import DEPTH_WEIGHT
from spinetrace.datasets.branched import BranchedRecipe, BranchedSimulation, simulate_branched

MAX_MATCH_DISTANCE_UM = 0.7


def match_branches(result: spinetrace.Result, case: BranchedSimulation) -> dict[int, int]:
    """Return the traced branch that covers most of each true branch. No traced branch is used twice."""
    locations = result.tree.locate_points(case.tree.points_um)
    is_covered = locations.distances_um < 1
    overlaps = pd.crosstab(
        case.tree.branch_numbers[is_covered], result.tree.branch_numbers[locations.node_indices[is_covered]]
    )
    rows, columns = linear_sum_assignment(overlaps, maximize=True)
    return dict(zip(overlaps.index[rows], overlaps.columns[columns], strict=True))


def score_stack(seed: int) -> dict[str, float]:
    """Return the measured and the true values of one stack. Odd seeds have two axons."""
    case = simulate_branched(BranchedRecipe(axons=2 * (seed % 2), random_seed=seed))
    result = spinetrace.track(case.frames, axes="TZYX", pixel_size=case.pixel_size, z_step=case.z_step)
    table = result.dendrites
    spines = result.measurements.query("state == 'present'")
    scale_um = np.multiply(case.tree.voxel_size_um, [DEPTH_WEIGHT, 1, 1])
    distances_um = cdist(spines[["z", "y", "x"]] * scale_um, case.truth[["z", "y", "x"]] * scale_um)
    rows, true_rows = linear_sum_assignment(distances_um.clip(max=MAX_MATCH_DISTANCE_UM))
    is_match = distances_um[rows, true_rows] < MAX_MATCH_DISTANCE_UM
    expected_branches = case.truth.branch.map(match_branches(result, case)).to_numpy()[true_rows[is_match]]
    return {
        "seed": seed,
        "branches": len(table),
        "true_branches": len(case.tree.branches),
        "length": table.length.sum(),
        "true_length": case.tree.length_um,
        "protruding": round((table.protruding_density * table.length).sum()),
        "true_protruding": case.truth.protruding.sum(),
        # A detection of a real spine that an annotator would not count is neither right nor wrong.
        "counted": len(spines) - (~case.truth.counted.to_numpy()[true_rows[is_match]]).sum(),
        "true_counted": case.truth.counted.sum(),
        "spines": table.spines.sum(),
        "true_spines": len(case.truth),
        "matched": is_match.sum(),
        "on_own_branch": (spines.branch.to_numpy()[rows[is_match]] == expected_branches).sum(),
    }


def print_scores(first_seed: int = 300, stack_count: int = 10) -> None:
    """Print a row for each stack, and the pooled errors."""
    table = pd.DataFrame(map(score_stack, range(first_seed, first_seed + stack_count))).set_index("seed")
    table.loc["all"] = table.sum()
    length_ratios = table.length / table.true_length
    table["length_error"] = length_ratios - 1
    for name in ("counted", "protruding", "spines"):
        table[f"{name}_density_error"] = table[name] / table[f"true_{name}"] / length_ratios - 1
    table["own_branch_fraction"] = table.on_own_branch / table.matched
    print(table.round(3).to_string())


if __name__ == "__main__":
    print_scores(*map(int, sys.argv[1:]))
