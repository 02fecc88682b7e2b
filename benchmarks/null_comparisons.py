"""The false positive rate of the comparison of groups, on unbalanced tables with no true difference.

Each of two groups has 3 to 6 animals, an animal 1 to 4 cells, and a cell 3 to 20 spines. Spines have a standard
deviation of 1, and cells of 0.5.
"""

import argparse
import math

import numpy as np
import pandas as pd

from spinetrace.analysis.mixed_model import ConvergenceError, compare_unpaired, estimate_unit_means

ANIMAL_SIGMAS = (0.0, 0.1, 1.0, 3.0)


def simulate_table(rng, animal_sigma):
    """Return a table with no true effect, whose animal means have the standard deviation `animal_sigma`."""
    rows = []
    for group in range(2):
        for unit in range(rng.integers(3, 7)):
            unit_mean = rng.normal(0, animal_sigma)
            for cell in range(rng.integers(1, 5)):
                values = rng.normal(rng.normal(unit_mean, 0.5), 1, rng.integers(3, 21))
                rows += [(group, unit, cell, value) for value in values]
    return pd.DataFrame(rows, columns=["group", "unit", "cell", "value"])


def compute_p_value(table):
    """Return the p-value of the unpaired comparison, or NaN if the fit does not converge."""
    try:
        units = estimate_unit_means(table)
    except ConvergenceError:
        return math.nan
    return compare_unpaired(units.loc[0], units.loc[1]).p


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=1000)
    table_count = parser.parse_args().tables
    print("standard deviation between animals: fraction with p < 0.05, fraction with no p-value")
    for index, animal_sigma in enumerate(ANIMAL_SIGMAS):
        rng = np.random.default_rng(index)
        p_values = np.array([compute_p_value(simulate_table(rng, animal_sigma)) for _ in range(table_count)])
        print(f"{animal_sigma:g}: {np.mean(p_values < 0.05):.3f} {np.isnan(p_values).mean():.3f}", flush=True)
