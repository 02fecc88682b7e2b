"""The values that a study compares: one for each spine, for each series' dendrites, or for counts for each unit."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from spinetrace.core.numerics.compiled import Array
from spinetrace.study.counts import (
    UNIT_KEYS,
    DendriteStates,
    collect_states,
    count_dendrites,
    pool_rates,
    pool_survival,
)
from spinetrace.study.dendrite_values import collect_dendrite_values
from spinetrace.study.summaries import Tables

MAX_INTERVAL_RATIO = 1.25
"""Rates are per interval, so two groups' rates are comparable only if their mean intervals are within this ratio."""


def collect_values(tables: Tables) -> Iterator[pd.DataFrame]:
    """Collect the volumes, volume changes, dendrite measures, turnover rates and survival that are compared.

    Parameters
    ----------
    tables : mapping of str to DataFrame
        From `join_design_and_times`.

    Yields
    ------
    DataFrame
        With the columns measure, value, group and unit. A value that depends on the times also has a time_unit, and
        is compared only with values of the same time unit.
    """
    spine_keys = [*UNIT_KEYS, "cell", "series", "spine"]
    measurements = tables["measurements"]
    baseline = measurements[(measurements.time < 0) | ~measurements.time_unit.str.endswith("stimulus")]
    for measure in measurements.columns.intersection(["volume", "volume_um3"]):
        yield baseline.groupby(spine_keys)[measure].mean().rename("value").reset_index().assign(measure=measure)
    if "plasticity" in tables:
        yield tables["plasticity"].melt([*spine_keys, "role", "time_unit"], ["transient", "sustained"], "measure")
    if "dendrites" in tables:
        yield from collect_dendrite_values(tables["dendrites"])
    dendrites = collect_states(tables)
    yield from (rates for rates in pool_rates(count_dendrites(dendrites), []) if set(rates.measure) == {"density"})
    for time_unit in dict.fromkeys(_get_duration_unit(dendrite.time_unit) for dendrite in dendrites):
        members = [dendrite for dendrite in dendrites if _get_duration_unit(dendrite.time_unit) == time_unit]
        yield _pool_interval_rates(members).assign(time_unit=time_unit)
    for _, curves in pool_survival(dendrites).groupby("time_unit"):
        yield from _summarize_survival(curves)


def _get_duration_unit(time_unit: str) -> str:
    """Return the unit of an interval, which does not depend on whether times are relative to a stimulus."""
    return {"min from stimulus": "min", "frames from stimulus": "frame"}.get(time_unit, time_unit)


def _pool_interval_rates(dendrites: list[DendriteStates]) -> pd.DataFrame:
    """Return each unit's rates over all intervals, or between the groups' shared time points if intervals differ."""

    def pool_counts(counts: pd.DataFrame) -> pd.DataFrame:
        return pd.concat(pool_rates(counts, [])).query("measure != 'density'")

    counts = count_dendrites(dendrites)
    rates = pool_counts(counts)
    intervals = rates[rates.measure == "loss_rate"].groupby("group").interval.mean()
    shared_times = _find_shared_times(counts.dropna(subset="present"))
    if intervals.max() > MAX_INTERVAL_RATIO * intervals.min() and len(shared_times) > 1:
        rates = pool_counts(count_dendrites([dendrite.select_times(shared_times) for dendrite in dendrites]))
        rates["note"] = "Counted between the time points that all groups share."
    return rates


def _find_shared_times(table: pd.DataFrame) -> Array:
    """Return the sorted times that every group of `table` has."""
    group_counts = table.groupby("time").group.nunique()
    return group_counts.index[group_counts == table.group.nunique()].to_numpy(float)


def _summarize_survival(curves: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yield each unit's survival at the last time that most units reach, and its mean survival up to that time."""
    start = curves.time.min()
    later = curves[curves.time > max(start, 0)]
    if later.empty:
        return
    by_time = later.groupby("time").group.agg(group_count="nunique", unit_count="size")
    by_time["unit_count"] = by_time.unit_count.clip(upper=later.groupby(UNIT_KEYS).ngroups // 2 + 1)
    end = by_time.reset_index().sort_values(["unit_count", "group_count", "time"]).time.iloc[-1]
    final = later[later.time == end]
    missing_count = curves.groupby(UNIT_KEYS).ngroups - len(final)
    if missing_count:
        final = final.assign(note=f"{missing_count} with no value at this time left out.")
    yield final
    # Groups that were imaged on different days would differ by the error of the trapezoidal rule alone.
    curves = curves[curves.time <= end].merge(final[UNIT_KEYS])
    times = np.union1d(_find_shared_times(curves), [start, end])
    means = []
    for _, curve in curves.groupby(UNIT_KEYS, sort=False):
        means.append(np.trapezoid(np.interp(times, curve.time, curve.value), times) / (end - start))
    yield final.assign(measure="survival_curve", value=means)
