"""Plots of a study's groups, in which each experimental unit (such as an animal) is one line or dot."""

import math
import textwrap
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from spinetrace.analysis.plasticity import ROLES
from spinetrace.core.errors import InputError
from spinetrace.plotting.figures import FigureSpecification
from spinetrace.study.comparisons import fill_text_columns
from spinetrace.study.summaries import Tables, average_time_course

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PLOTTED_TABLES = ("summary-units", "comparisons-units", "comparisons")
"""The tables that the plots are made from."""
_AXIS_LABELS = {
    "change": "ΔV/V₀ (%)",
    "transient": "Transient ΔV/V₀ (%)",
    "sustained": "Sustained ΔV/V₀ (%)",
    "density": "Spines per µm",
    "gain_rate": "Gained (%)",
    "loss_rate": "Lost (%)",
    "turnover": "Turnover (%)",
    "survival": "Surviving (%)",
    "survival_curve": "Mean of the survival curve (%)",
    "volume": "Relative volume (µm² of shaft)",
    "volume_um3": "Volume (µm³)",
    "dendrite_length": "Dendritic length per series (µm)",
    "dendrite_density": "Spines per µm of whole dendrites",
    "protruding_density": "Protruding spines per µm",
    "mushroom_fraction": "Mushroom spines (%)",
    "stubby_fraction": "Stubby spines (%)",
    "thin_fraction": "Thin spines (%)",
    "filopodium_fraction": "Filopodia (%)",
    "median_volume": "Median volume (µm² of shaft)",
    "median_volume_um3": "Median volume (µm³)",
    "median_length": "Median spine length (µm)",
    "median_length_3d": "Median 3D spine length (µm)",
    "median_neck_length": "Median neck length (µm)",
}
_COUNT_MEASURES = ("density", "gain_rate", "loss_rate", "turnover", "survival", "survival_curve")
_TIME_COURSE_MEASURES = ("change", "density", "turnover", "survival")
_COLOURS = ("#333333", "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's palette
_PANEL_WIDTH_INCHES = 4.4
_PANEL_HEIGHT_INCHES = 3.3
_COLUMN_COUNT = 3
_MAX_BRACKETS = 6
Panel = Callable[["Axes"], None]


def list_group_plots(tables: Tables) -> list[str]:
    """List the names of the panels for which a study has data.

    Parameters
    ----------
    tables : mapping of str to DataFrame
        At least the `PLOTTED_TABLES`.
    """
    return list(_build_panels(tables))


def make_group_plot(tables: Tables, name: str = "groups") -> FigureSpecification:
    """Make one panel, or a grid of all of them.

    Parameters
    ----------
    tables : mapping of str to DataFrame
        At least the `PLOTTED_TABLES`.
    name : str
        One of `list_group_plots`, or "groups" for the grid.

    Raises
    ------
    InputError
        If there is no panel of that name.
    """
    panels = _build_panels(tables)
    if name in panels:
        return FigureSpecification(lambda figure: panels[name](figure.subplots()))
    if name != "groups":
        raise InputError(f"The study has no plot named {name!r}. Choose from: groups, {', '.join(panels)}.")
    row_count = max(math.ceil(len(panels) / _COLUMN_COUNT), 1)

    def draw_grid(figure: Figure) -> None:
        figure.set_layout_engine("none")  # automatic layout of so many panels would take seconds
        for index, draw_panel in enumerate(panels.values()):
            row, column = divmod(index, _COLUMN_COUNT)
            left = (column + 0.18) / _COLUMN_COUNT
            bottom = (row_count - 1 - row + 0.2) / row_count
            draw_panel(figure.add_axes((left, bottom, 0.78 / _COLUMN_COUNT, 0.7 / row_count)))

    return FigureSpecification(draw_grid, (_COLUMN_COUNT * _PANEL_WIDTH_INCHES, row_count * _PANEL_HEIGHT_INCHES))


def select_comparisons(tables: Tables, panel_name: str) -> pd.DataFrame:
    """Return the rows of the table "comparisons" that test the measure which a panel shows.

    Parameters
    ----------
    tables : mapping of str to DataFrame
    panel_name : str
        One of `list_group_plots`.
    """
    plotted_measure = panel_name.partition("-")[0]
    tested_measures = {"change": ["transient", "sustained"], "survival": ["survival", "survival_curve"]}
    comparisons = tables["comparisons"]
    return comparisons[comparisons.measure.isin(tested_measures.get(plotted_measure, [plotted_measure]))]


def _build_panels(tables: Tables) -> dict[str, Panel]:
    """Return the function that draws each panel, by the panel's name."""
    time_courses = tables["summary-units"].dropna(subset="time")
    unit_values = fill_text_columns(tables["comparisons-units"], "time_unit")
    comparisons = fill_text_columns(tables["comparisons"], "time_unit")
    groups = dict.fromkeys([*unit_values.group, *time_courses.group])
    colours = {group: _COLOURS[index % len(_COLOURS)] for index, group in enumerate(groups)}
    is_uncaging = all(str(time_unit).endswith("stimulus") for time_unit in time_courses.time_unit.unique())
    panels: dict[str, Panel] = {}
    for measure in _AXIS_LABELS:
        if is_uncaging and measure in _COUNT_MEASURES:
            continue
        measure_values = unit_values[unit_values.measure == measure]
        for time_unit, rows in measure_values.groupby("time_unit"):
            name = measure + _get_suffix(str(time_unit), measure_values)
            tests = comparisons[(comparisons.measure == measure) & (comparisons.time_unit == time_unit)]
            panels[name] = partial(_draw_dot_plot, rows, tests, colours)
        if measure in _TIME_COURSE_MEASURES or (measure == "volume" and not is_uncaging):
            panels |= _build_time_course_panels(measure, time_courses[time_courses.measure == measure], colours)
    return panels


def _build_time_course_panels(measure: str, table: pd.DataFrame, colours: dict[str, str]) -> dict[str, Panel]:
    """Return a panel for each time unit with several time points, and for volume change one for each role too."""
    tables_by_label = {role: table[table.role == role] for role in ROLES} if measure == "change" else {"course": table}
    panels: dict[str, Panel] = {}
    for label, label_table in tables_by_label.items():
        for time_unit, rows in label_table.groupby("time_unit"):
            if rows.time.nunique() > 1:
                name = f"{measure}-{label}" + _get_suffix(str(time_unit), table)
                panels[name] = partial(_draw_time_course, rows, colours)
    return panels


def _get_suffix(time_unit: str, table: pd.DataFrame) -> str:
    """Return the end of a panel's name, which distinguishes it from the panels of the other time units in `table`."""
    time_units = table.time_unit.unique()
    if len(time_units) <= 1:
        return ""
    first_words = {name.partition(" ")[0] for name in time_units}
    words = time_unit.split()[:1] if len(first_words) == len(time_units) else time_unit.split()
    return "-".join(["", *words])


def _prepare_y_axis(table: pd.DataFrame, axes: Axes) -> None:
    """Label the axis, and draw a line at 0. That keeps 0 in view, so that no difference is magnified."""
    axes.set_ylabel(_AXIS_LABELS[table.measure.iloc[0]])
    axes.axhline(0, color="grey", lw=0.8, ls=":")


def _get_scale(table: pd.DataFrame) -> int:
    """Return the factor from the table's values to the axis's unit."""
    return 100 if "%" in _AXIS_LABELS[table.measure.iloc[0]] else 1


def _draw_time_course(table: pd.DataFrame, colours: dict[str, str], axes: Axes) -> None:
    """Draw a thin line for each unit, and each group's mean ± SEM over them."""
    _prepare_y_axis(table, axes)
    scale = _get_scale(table)
    scaled = table.assign(value=table.value * scale)
    legend_lines = []
    legend_labels = []
    for group, colour in colours.items():
        group_rows = scaled[scaled.group == group]
        if not len(group_rows):
            continue
        for _, unit_rows in group_rows.groupby("unit"):
            axes.plot(unit_rows.time, unit_rows.value, color=colour, lw=0.6, alpha=0.45)
        mean = scale * average_time_course(table[table.group == group])
        sem = group_rows.groupby("time").value.sem()
        legend_lines += axes.plot(mean.index, mean, color=colour, lw=2)
        axes.fill_between(mean.index, mean - sem, mean + sem, color=colour, alpha=0.18, lw=0)
        legend_labels.append(f"{group} ({group_rows.unit.nunique()})")
    axes.set_xlabel(table.time_unit.iloc[0].capitalize().replace("Min", "Minutes"))
    role = str(table.role.iloc[0])
    if role in ROLES:
        axes.set_title(f"{role.capitalize()} spines", fontsize="medium")
    if len(legend_labels) <= len(_COLOURS):
        axes.legend(legend_lines, legend_labels, frameon=False, fontsize="small")


def _draw_dot_plot(table: pd.DataFrame, tests: pd.DataFrame, colours: dict[str, str], axes: Axes) -> None:
    """Draw a dot for each unit, beside the mean ± SEM. Lines join the paired values of one individual."""
    _prepare_y_axis(table, axes)
    table = fill_text_columns(table.assign(value=table.value * _get_scale(table)), "role")
    time_unit = table.time_unit.iloc[0]
    axes.set_xlabel(f"Time unit: {time_unit}" if time_unit.startswith("frame") else "")
    roles = [role for role in (*ROLES, "") if role in set(table.role)]
    groups = [group for group in colours if group in set(table.group)]
    has_several_groups = len(groups) > 1
    x_positions = {
        (role, group): role_index * (len(groups) + 0.5) + group_index
        for role_index, role in enumerate(roles)
        for group_index, group in enumerate(groups)
    }
    units_by_column = table.groupby(["role", "group"]).unit
    jitter = (units_by_column.rank() - 0.5) / units_by_column.transform("size") - 0.5
    column_x = np.array([x_positions[key] for key in zip(table.role, table.group, strict=True)])
    table["x"] = column_x + 0.3 * jitter - 0.1

    pairing_keys = ["individual", "role"] if has_several_groups else ["individual"]
    for _, rows in table.sort_values("x").groupby(pairing_keys):
        axes.plot(rows.x, rows.value, color="grey", lw=0.5, alpha=0.6)
    for (role, group), x in x_positions.items():
        rows = table[(table.role == role) & (table.group == group)]
        axes.plot(rows.x, rows.value, "o", color=colours[group], ms=4.5, mfc="white")
        mean, sem = rows.value.agg(["mean", "sem"])
        axes.errorbar(x + 0.25, mean, sem, fmt="_", color=colours[group], ms=12, mew=2)
    _label_columns(axes, x_positions, roles, groups)

    tests = fill_text_columns(tests, "role", "versus_role").dropna(subset="p_adjusted")
    if has_several_groups:
        tests = tests[tests.role == tests.versus_role]
    _draw_brackets(axes, tests, x_positions)


def _label_columns(axes: Axes, x_positions: dict[tuple[str, str], float], roles: list[str], groups: list[str]) -> None:
    """Label a dot plot's columns by group, or by role if there is one group. With several of both, roles go on top."""
    is_crowded = len(x_positions) > 4 and max(map(len, groups)) > 30 / len(x_positions)
    labels = [role if role and len(groups) == 1 else textwrap.fill(group, 14) for role, group in x_positions]
    axes.set_xticks(list(x_positions.values()), labels, fontsize="small", rotation=30 if is_crowded else 0)
    axes.set_xlim(-0.6, max(x_positions.values()) + 0.7)
    if len(roles) > 1 and len(groups) > 1:
        top_axis = axes.secondary_xaxis("top")
        top_axis.set_xticks([x_positions[role, groups[0]] + (len(groups) - 1) / 2 for role in roles], roles)
        top_axis.tick_params(length=0)
        top_axis.spines["top"].set_visible(False)


def _draw_brackets(axes: Axes, tests: pd.DataFrame, x_positions: dict[tuple[str, str], float]) -> None:
    """Draw a bar with the adjusted p-value of each test, or none if there are over `_MAX_BRACKETS`."""
    if not 0 < len(tests) <= _MAX_BRACKETS:
        return
    bottom, top = axes.get_ylim()
    level_height = 0.1 * (top - bottom)
    right_ends: list[float] = []  # of the last bar on each level
    for test in tests.to_dict("records"):
        left, right = sorted(x_positions[test[f"{prefix}role"], test[f"{prefix}group"]] for prefix in ("", "versus_"))
        level = next((level for level, end in enumerate(right_ends) if end < left), len(right_ends))
        right_ends[level : level + 1] = [right]
        y = top + level * level_height
        axes.plot([left, right], [y, y], color="black", lw=0.8)
        label = f"adj. p = {test['p_adjusted']:.2g}"
        axes.text((left + right) / 2, y + level_height / 8, label, ha="center", va="bottom", size="x-small")
    axes.set_ylim(bottom, top + len(right_ends) * level_height)
