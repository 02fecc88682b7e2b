"""Tests each measure between each pair of groups, and between stimulated and distant spines within a group."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import asdict, fields
from functools import cache, partial
from itertools import combinations
from typing import Any

import pandas as pd

from spinetrace.analysis.mixed_model import (
    MIN_UNIT_COUNT,
    ConvergenceError,
    GroupDifference,
    compare_paired,
    compare_unpaired,
    estimate_unit_means,
)
from spinetrace.analysis.plasticity import ROLES
from spinetrace.core.messages import Message, Option
from spinetrace.study.compared_values import MAX_INTERVAL_RATIO, collect_values
from spinetrace.study.counts import UNIT_KEYS
from spinetrace.study.summaries import Tables, compute_unit_means, join_design_and_times

MAX_GROUPS = 12
_MEASURE_KEYS = ["measure", "role", "time", "time_unit"]
_COLUMNS = [
    *("measure", "role", "group", "versus_role", "versus_group", "time", "time_unit", "design"),
    *("n_units", "versus_n_units", "mean", "versus_mean", *(field.name for field in fields(GroupDifference))),
    *("p_adjusted", "note", "family"),
]
logger = logging.getLogger("spinetrace")
ComparisonRow = dict[str, Any]


def compute_comparisons(tables: Tables, design: pd.DataFrame, unit: str) -> dict[str, pd.DataFrame]:
    """Test all comparisons, and adjust the p-values within each family by Holm's (1979) step-down method.

    Parameters
    ----------
    tables : mapping of str to DataFrame
        The rows' concatenated tables, with a column `series`.
    design : DataFrame
        From `build_design`.
    unit : str
        The name of the experimental unit, such as "animal", for notes and warnings.

    Returns
    -------
    dict of str to DataFrame
        "comparisons" has a row for each test. "comparisons-units" has each unit's mean of each compared measure.
    """
    tables = join_design_and_times(tables, design)
    individuals = design.groupby(UNIT_KEYS).individual.first()
    values = pd.concat(collect_values(tables)).dropna(subset="value").astype({"value": float})
    values = values.reindex(columns=[*_MEASURE_KEYS, *UNIT_KEYS, "cell", "series", "value", "interval", "note"])
    values = fill_text_columns(values, "cell", "series", "note")
    values = values.join(individuals, on=UNIT_KEYS)
    groups = list(design.group.unique())
    if len(groups) > MAX_GROUPS:
        logger.warning(
            Message(
                t"{len(groups)} groups are not compared: the limit is {MAX_GROUPS}. Choose fewer with {Option('by')}."
            )
        )
        groups = []

    table = pd.DataFrame([*_compare_groups(values, groups, unit), *_compare_roles(values, groups, unit)])
    table = fill_text_columns(table.reindex(columns=_COLUMNS), "note")
    for _, p_values in table.dropna(subset="p").groupby("family").p:
        from statsmodels.stats.multitest import multipletests  # slow to import

        table.loc[p_values.index, "p_adjusted"] = multipletests(p_values, method="holm")[1]
    for warning in (*_describe_time_units(tables["measurements"]), *list_design_warnings(table, design, unit)):
        logger.warning("%s", warning)

    unit_values = compute_unit_means(values, _MEASURE_KEYS).drop(columns="n_series").join(individuals, on=UNIT_KEYS)
    table["difference"] = table.difference.astype(float).round(12) + 0.0  # adding 0.0 turns -0.0 into 0.0
    # Significant digits, not decimals, so that a small p-value does not become 0.
    rounded = table.select_dtypes(float).map(lambda number: float(f"{number:.6g}"))
    return {
        "comparisons": table.assign(**{name: rounded[name] for name in rounded.columns}),
        "comparisons-units": unit_values.round(6),
    }


def list_design_warnings(comparisons: pd.DataFrame, design: pd.DataFrame, unit: str) -> Iterator[str]:
    """Yield warnings about small groups, possible pseudoreplication, and pairing that may be unintended.

    Parameters
    ----------
    comparisons : DataFrame
        The table "comparisons" of `compute_comparisons`.
    design : DataFrame
        From `build_design`.
    unit : str
        The name of the experimental unit.
    """
    if comparisons.empty:
        return
    group_sizes = design.groupby("group", sort=False).unit.nunique()
    small_groups = [f"{group} has {size}" for group, size in group_sizes.items() if size < MIN_UNIT_COUNT]
    if small_groups:
        yield f"A group needs {MIN_UNIT_COUNT} {format_plural(unit)} for a p-value: {', '.join(small_groups)}."
    if unit == "series" and comparisons.p.notna().any():
        yield "Each series counts as independent. If some share an animal, give the sheet a column animal."
    if ((comparisons.design == "paired") & (comparisons.group != comparisons.versus_group)).any():
        yield Message(
            t"Some {format_plural(unit)} have the same name in two groups, so each is compared with itself. "
            t"If they are not the same, name them apart or use {Option('paired', False)}."
        )


def describe_comparisons(comparisons: pd.DataFrame) -> list[str]:
    """Format each comparison as a line of text, with its difference, confidence interval and p-values.

    Parameters
    ----------
    comparisons : DataFrame
        Rows of the table "comparisons" of `compute_comparisons`.
    """
    has_several_time_units = comparisons.time_unit.nunique() > 1
    lines = []
    for row in fill_text_columns(comparisons, "role", "versus_role", "time_unit", "note").to_dict("records"):
        varied_key, fixed_key = ("group", "role") if row["group"] != row["versus_group"] else ("role", "group")
        labels = [row["measure"], row[fixed_key]]
        if has_several_time_units:
            labels.append(row["time_unit"])
        title = ", ".join(filter(None, labels))
        line = f"{title}: {row[varied_key]} − {row[f'versus_{varied_key}']} = {row['difference']:.3g}"
        if pd.notna(row["p"]):
            line += f" ({row['low']:.3g} to {row['high']:.3g}), p = {row['p']:.2g}, adjusted {row['p_adjusted']:.2g}"
        if row["design"] == "paired":
            line += ", paired"
        lines.append(f"{line}. {row['note']}".strip())
    return lines


def fill_text_columns(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Return a copy of `table` in which `columns` are strings, with "" for missing values."""
    return table.astype(dict.fromkeys(columns, str)).fillna(dict.fromkeys(columns, ""))


def format_plural(unit: str) -> str:
    """Return the lower-case English plural of the name of an experimental unit."""
    name = unit.lower()
    return {"series": "series", "mouse": "mice"}.get(name, f"{name.removesuffix('s')}s")


def _describe_time_units(measurements: pd.DataFrame) -> Iterator[str]:
    """Yield a warning if only some series have acquisition times."""
    time_units = measurements.groupby("series", sort=False).time_unit.first()
    untimed = list(time_units.index[time_units.str.startswith("frame")])
    if 0 < len(untimed) < len(time_units):
        yield (
            f"There are no times for {', '.join(untimed[:10])}{' and others' * (len(untimed) > 10)}, so their rates "
            "and changes are not pooled or compared with those of the other series. Give frame_interval or times."
        )


def _compare_groups(values: pd.DataFrame, groups: list[str], unit: str) -> Iterator[ComparisonRow]:
    """Yield a test for each measure and pair of groups. It is paired if enough individuals are in both groups."""
    for key, measure_values in values.groupby(_MEASURE_KEYS, dropna=False, sort=False):
        labels: ComparisonRow = dict(zip(_MEASURE_KEYS, key, strict=True))
        labels |= {"versus_role": labels["role"], "family": f"{labels['measure']} between groups"}
        values_by_group = dict(list(measure_values.groupby("group")))
        # One mixed model for all pairs, fitted on demand.
        fit_units = cache(partial(estimate_unit_means, measure_values))
        for pair in combinations([group for group in groups if group in values_by_group], 2):
            first, second = values_by_group[pair[0]], values_by_group[pair[1]]
            shared_count = len(_find_shared_individuals(first, second))
            min_unit_count = min(first.unit.nunique(), second.unit.nunique())
            if shared_count == min_unit_count or shared_count >= max(MIN_UNIT_COUNT, min_unit_count / 2):
                yield labels | _build_paired_row(first, second, unit)
            else:
                note = f"{shared_count} in both groups, and counted as independent." if shared_count else ""
                run_test = partial(_run_unpaired_test, fit_units, pair)
                yield labels | _build_row(first, second, run_test, "unpaired", unit, note)


def _run_unpaired_test(fit_units: Callable[[], pd.DataFrame], groups: tuple[str, str]) -> GroupDifference:
    return compare_unpaired(*(fit_units().loc[[group]] for group in groups))


def _compare_roles(values: pd.DataFrame, groups: list[str], unit: str) -> Iterator[ComparisonRow]:
    """Yield a paired test of each other role against the distant spines, for each measure and group."""
    *tested_roles, distant_role = ROLES
    keys = ["measure", "time_unit", "group"]
    for (measure, time_unit, group), group_values in values.dropna(subset="role").groupby(keys, sort=False):
        if group not in groups:
            continue
        distant_values = group_values[group_values.role == distant_role]
        labels = {"measure": measure, "time_unit": time_unit, "family": f"{measure} between roles"}
        for role in tested_roles:
            role_values = group_values[group_values.role == role]
            if _find_shared_individuals(role_values, distant_values):
                roles = {"role": role, "versus_role": distant_role}
                yield labels | roles | _build_paired_row(role_values, distant_values, unit)


def _find_shared_individuals(first: pd.DataFrame, second: pd.DataFrame) -> set[int]:
    return set(first.individual) & set(second.individual)


def _build_paired_row(first: pd.DataFrame, second: pd.DataFrame, unit: str) -> ComparisonRow:
    """Run a paired test on the individuals that are on both sides."""
    shared = _find_shared_individuals(first, second)
    unpaired_count = len({*first.individual, *second.individual} - shared)
    first = first[first.individual.isin(shared)]
    second = second[second.individual.isin(shared)]
    note = f"{unpaired_count} with no partner left out." if unpaired_count else ""
    return _build_row(first, second, partial(compare_paired, first, second), "paired", unit, note)


def _build_row(
    first: pd.DataFrame,
    second: pd.DataFrame,
    run_test: Callable[[], GroupDifference],
    design: str,
    unit: str,
    note: str,
) -> ComparisonRow:
    """Return both sides' means and the result of `run_test`, or a note on why there is no p-value."""
    row: ComparisonRow = {"design": design}
    for prefix, side in (("", first), ("versus_", second)):
        unit_values = compute_unit_means(side, []).value
        row[f"{prefix}group"] = side.group.iloc[0]
        row[f"{prefix}n_units"] = len(unit_values)
        row[f"{prefix}mean"] = unit_values.mean()
    difference = GroupDifference(row["mean"] - row["versus_mean"])
    intervals = first.interval.mean(), second.interval.mean()
    # `cause` is reported only if there is no p-value.
    if max(intervals) > MAX_INTERVAL_RATIO * min(intervals):
        cause = f"The groups were imaged at different intervals ({intervals[0]:.3g} and {intervals[1]:.3g})"
    else:
        try:
            difference = run_test()
            cause = f"The {format_plural(unit)} do not vary"
        except ConvergenceError:
            cause = "The REML fit of the mixed model did not converge"
    if min(row["n_units"], row["versus_n_units"]) < MIN_UNIT_COUNT:
        cause = f"Fewer than {MIN_UNIT_COUNT} {format_plural(unit)} in a group"
    cause_note = f"{cause}, so no p-value." if pd.isna(difference.p) else ""
    notes = filter(None, (cause_note, first.note.iloc[0], note))
    return row | asdict(difference) | {"note": " ".join(notes)}
