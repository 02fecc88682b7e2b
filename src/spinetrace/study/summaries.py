"""Group means in which each experimental unit (an animal or a cell) counts once, however many spines it has."""

from collections.abc import Iterator, Mapping

import pandas as pd

from spinetrace.analysis.survival import average_survival
from spinetrace.study.counts import UNIT_KEYS, collect_states, count_dendrites, pool_rates, pool_survival
from spinetrace.study.schedule import compute_shared_times

Tables = Mapping[str, pd.DataFrame]
_MEASURE_KEYS = ["measure", "role", "time_unit", "time"]
_OUTPUT_KEYS = ["measure", "role", "frame", "time", "time_unit"]
_AVERAGED_COLUMNS_BY_TABLE = {
    "measurements": ["volume", "volume_um3"],
    "change": ["change"],
    "plasticity": ["transient", "sustained"],
}


def compute_summaries(tables: Tables, design: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Summarise each measure at each time point, by unit and by group.

    Parameters
    ----------
    tables : mapping of str to DataFrame
        The rows' concatenated tables, with a column `series`.
    design : DataFrame
        From `build_design`: indexed by series, with the columns group and unit.

    Returns
    -------
    dict of str to DataFrame
        "summary" has each group's mean and SEM over its units. "summary-units" has each unit's value, and
        "summary-wide" has the same values with a column for each group.
    """
    units = _summarize_units(join_design_and_times(tables, design))
    return {
        "summary": _summarize_groups(units).round(6),
        "summary-units": units.round(6),
        "summary-wide": _tabulate_by_group(units).round(6),
    }


def join_design_and_times(tables: Tables, design: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Add to each table the columns of `design`, and replace its times with the study's shared time points.

    Parameters
    ----------
    tables : mapping of str to DataFrame
        With a column `series`. A table without a column `frame` gets only a time unit.
    design : DataFrame
        From `build_design`.
    """
    times = compute_shared_times(tables)
    joined = {}
    for name, table in tables.items():
        table = table.drop(columns=["time", "time_unit"], errors="ignore")
        if "frame" in table:
            table = table.join(times, on=["series", "frame"])
        else:
            table = table.join(times.groupby("series").time_unit.first(), on="series")
        joined[name] = table.join(design, on="series")
    return joined


def compute_unit_means(values: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Average over the spines of each series, and then over the series of each unit.

    Parameters
    ----------
    values : DataFrame
        With the columns value, series, group, unit and `keys`.
    keys : list of str
        Further columns whose values are averaged separately.

    Returns
    -------
    DataFrame
        Columns `keys`, group, unit, value and n_series.
    """
    series_means = values.dropna(subset="value").groupby([*keys, *UNIT_KEYS, "series"], dropna=False).value.mean()
    return series_means.groupby([*keys, *UNIT_KEYS], dropna=False).agg(value="mean", n_series="count").reset_index()


def average_time_course(values: pd.DataFrame) -> pd.Series:
    """Return a group's mean over its units, indexed by time. Survival curves are averaged by `average_survival`.

    Parameters
    ----------
    values : DataFrame
        The columns measure, unit, time and value, of one group, measure and time unit.
    """
    curves = values.pivot(index="unit", columns="time", values="value")
    if values.measure.iloc[0] == "survival":
        return pd.Series(average_survival(curves.to_numpy(float)), curves.columns)
    return curves.mean()


def _summarize_units(tables: Tables) -> pd.DataFrame:
    """Return each unit's means, rates and survival at each time point."""
    dendrites = collect_states(tables)
    rates = pool_rates(count_dendrites(dendrites), ["time_unit", "time"])
    units = pd.concat([*_average_spine_measures(tables), *rates, pool_survival(dendrites)]).dropna(subset="value")
    units = units.reindex(columns=[*_MEASURE_KEYS, *UNIT_KEYS, "value", "n_series", "interval"])
    units = units.astype({"role": "string", "time_unit": "string", "time": float, "value": float, "n_series": int})
    # A time point has a frame number only where it is the same in all series.
    frame_stats = tables["measurements"].groupby(["time_unit", "time"]).frame.agg(["first", "nunique"])
    frames = frame_stats["first"].where(frame_stats["nunique"] == 1).astype("Int64").rename("frame")
    units = units.sort_values([*_MEASURE_KEYS, *UNIT_KEYS]).join(frames, on=["time_unit", "time"])
    return units[[*_OUTPUT_KEYS, *UNIT_KEYS, "value", "n_series", "interval"]].reset_index(drop=True)


def _summarize_groups(units: pd.DataFrame) -> pd.DataFrame:
    """Return each group's mean, SEM and number of units."""
    by_group = units.groupby([*_OUTPUT_KEYS, "group"], dropna=False, sort=False)
    statistics = by_group.value.agg(mean="mean", sem="sem", n_units="count")
    groups = pd.DataFrame(statistics).assign(interval=by_group.interval.mean().to_numpy()).reset_index()
    for (time_unit, group), curves in units[units.measure == "survival"].groupby(["time_unit", "group"]):
        is_curve = (groups.measure == "survival") & (groups.time_unit == time_unit) & (groups.group == group)
        groups.loc[is_curve, "mean"] = groups.time[is_curve].map(average_time_course(curves))
    return groups


def _tabulate_by_group(units: pd.DataFrame) -> pd.DataFrame:
    """Return the units' values with a column for each group."""
    keys = [*_OUTPUT_KEYS, "unit"]
    wide: pd.DataFrame = units[keys].drop_duplicates()
    for group, rows in units.groupby("group"):
        column = f"group {group!s}" if group in keys else group
        wide = wide.merge(rows[[*keys, "value"]].rename(columns={"value": column}), how="left", on=keys)
    return wide


def _average_spine_measures(tables: Tables) -> Iterator[pd.DataFrame]:
    """Yield the unit means of each measure that has a value for each spine."""
    for name, measures in _AVERAGED_COLUMNS_BY_TABLE.items():
        table = tables.get(name, pd.DataFrame())
        for measure in table.columns.intersection(measures):
            keys = [key for key in _MEASURE_KEYS if key in table]
            yield compute_unit_means(table.assign(value=table[measure].astype(float)), keys).assign(measure=measure)
