"""How often the comparison of groups finds a difference in simulated tables, beside a t-test on the animals' means.

Animals differ by a standard deviation of 1, their one to four cells by 0.5, and each cell's 3 to 20 spines by 1.
In the paired design every cell is seen under both conditions, and animals differ in their response by 0.5.
"""

import argparse

import numpy as np
import pandas as pd
from scipy import stats

from spinetrace.analysis.mixed_model import compare_paired, compare_unpaired, estimate_unit_means


def simulate_table(rng, animal_count, is_paired):
    """Return a table with no true effect and `animal_count` animals per group, one row per spine."""
    rows = []
    for unit in range(animal_count * (2 - is_paired)):
        offset = rng.normal()
        responses = rng.normal(0, 0.5 / np.sqrt(2), 2) * is_paired
        for cell in range(rng.integers(1, 5)):
            cell_mean = offset + rng.normal(0, 0.5)
            for group in (0, 1) if is_paired else (unit % 2,):
                values = rng.normal(cell_mean + responses[group], 1, rng.integers(3, 21))
                rows += [(group, unit, cell, value) for value in values]
    return pd.DataFrame(rows, columns=["group", "unit", "cell", "value"])


def detect_effect(table, is_paired, effect):
    """Return whether the null hypothesis is rejected without and with `effect`: by the model, then by the t-test.

    An effect only shifts the estimate, so one table gives all four results.
    """
    means = table.groupby(["group", "unit", "cell"]).value.mean().groupby(["group", "unit"]).mean()
    if is_paired:
        comparison = compare_paired(table[table.group == 0], table[table.group == 1])
    else:
        units = estimate_unit_means(table)
        comparison = compare_unpaired(units.loc[0], units.loc[1])
    test = stats.ttest_rel if is_paired else stats.ttest_ind
    t_test_rejections = [test(means[0] + shift, means[1]).pvalue < 0.05 for shift in (0, effect)]
    return comparison.p < 0.05, not comparison.low <= -effect <= comparison.high, *t_test_rejections


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=1000)
    table_count = parser.parse_args().tables
    print("design, animals a group: false positives, power; the same of the t-test")
    for is_paired in (False, True):
        for animal_count in (4, 6, 10):
            rng = np.random.default_rng([animal_count, is_paired])
            effect = (1.8 if is_paired else 4) / np.sqrt(animal_count)
            rejection_rates = np.mean(
                [
                    detect_effect(simulate_table(rng, animal_count, is_paired), is_paired, effect)
                    for _ in range(table_count)
                ],
                0,
            )
            print(f"{'paired' if is_paired else 'unpaired'}, {animal_count}:", *rejection_rates.round(3), flush=True)
