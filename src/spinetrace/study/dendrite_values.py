"""The values of the dendrites table that a study compares: one for each series."""

from collections.abc import Iterator

import pandas as pd

from spinetrace.analysis.dendrite_table import CLASS_FRACTIONS, MEDIANS
from spinetrace.study.counts import UNIT_KEYS

_SERIES_KEYS = [*UNIT_KEYS, "cell", "series"]
_DENSITY_MEASURES = {"density": "dendrite_density", "protruding_density": "protruding_density"}
_SPINE_MEASURES = [column.name for column in (*CLASS_FRACTIONS.values(), *MEDIANS.values())]


def collect_dendrite_values(dendrites: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Pool the branches and frames of each series, so that a short branch has little weight.

    Densities are weighted by length, and class fractions and medians by the number of spines. A tree with no spine in
    any frame is left out, as an axon or a dendrite that was not scored. So is a series with a stimulus.

    Parameters
    ----------
    dendrites : DataFrame
        The table "dendrites" from `join_design_and_times`.

    Yields
    ------
    DataFrame
        For each measure: the columns group, unit, cell, series, measure and value.
    """
    table = dendrites.assign(spines=dendrites.spines.astype(float))
    has_spines = table.groupby(["series", "tree"]).spines.transform("sum") > 0
    table = table[has_spines & ~table.time_unit.str.endswith("stimulus")]
    if table.empty:
        return
    lengths_um = table.drop_duplicates(["series", "branch"]).groupby(_SERIES_KEYS).length.sum()
    yield lengths_um.rename("value").reset_index().assign(measure="dendrite_length")
    for name, measure in _DENSITY_MEASURES.items():
        yield _compute_weighted_means(table, name, "length").assign(measure=measure)
    for name in table.columns.intersection(_SPINE_MEASURES):
        yield _compute_weighted_means(table, name, "spines").assign(measure=name)


def _compute_weighted_means(table: pd.DataFrame, value_name: str, weight_name: str) -> pd.DataFrame:
    """Return each series' mean of the column `value_name`, weighted by the column `weight_name`."""
    values = table[value_name].astype(float)
    weights = table[weight_name].where(values.notna())
    sums = table.assign(total=values * weights, weight=weights).groupby(_SERIES_KEYS)[["total", "weight"]].sum()
    return (sums.total / sums.weight.where(sums.weight > 0)).rename("value").reset_index()
