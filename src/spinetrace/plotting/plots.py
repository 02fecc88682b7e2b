"""The plots of a result, for the window, the report and files. An artist's gid is its spine number."""

import re
import textwrap
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from spinetrace.analysis.fates import COHORTS
from spinetrace.analysis.results import Result
from spinetrace.analysis.spines_by_day import has_multiple_sessions
from spinetrace.core.errors import InputError
from spinetrace.core.messages import Option
from spinetrace.plotting.dendrite_figure import draw_density_profile, make_dendrite_figure
from spinetrace.plotting.figures import FigureSpecification
from spinetrace.plotting.overlays import get_spine_colour
from spinetrace.plotting.plasticity_figure import ROLE_COLOURS, make_plasticity_figure
from spinetrace.plotting.turnover_figure import (
    EVENT_STYLES,
    FONT_SIZE_POINTS,
    compute_panels_height,
    draw_turnover_figure,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Tables = Mapping[str, pd.DataFrame]
_COHORT_COLOURS = dict(zip(COHORTS, ("#009e73", "#e69f00", "#0072b2"), strict=True))
_DAYS_MAX_SIZE_INCHES = 7.2, 9.6  # 183 × 244 mm, a journal's full page
_DAYS_CURVES_HEIGHT_INCHES = 2.3
_MAX_DAYS_LEGEND_ENTRIES = 5
_MAX_LEGEND_ENTRIES = 12
_LEGEND_HANDLE_LENGTH = 3.5  # in font sizes; on a shorter handle, the marker hides the dash pattern
_COLUMN_PATTERNS_BY_UNIT = {
    "µm": r".*(length.*|width|protrusion)|position|.*_distance",
    "µm³": ".*_um3",
    "µm² of shaft": r"(channel\d+_)?volume.*",
}
_SECONDS_BY_UNIT = {"days": 86400, "h": 3600, "min": 60, "s": 1}


def _compute_time_axis(result: Result) -> tuple[Any, str]:
    """Return the frame times in the largest unit that the series spans twice, and the axis label."""
    times = result.series.times
    if times is None:
        return pd.RangeIndex(len(result.series)).to_numpy(), "Frame"
    unit = next((unit for unit, length in _SECONDS_BY_UNIT.items() if times[-1] - times[0] >= 2 * length), "s")
    return (times - times[0]) / _SECONDS_BY_UNIT[unit], f"Time ({unit})"


def _draw_column(column: str, axes: Axes, result: Result, tables: Tables, selected_spine: int | None) -> None:
    """Plot a column of the table "measurements" or "change" against time, with one line per spine."""
    times, time_label = _compute_time_axis(result)
    table = tables["measurements"] if column in tables["measurements"] else tables["change"]
    if not pd.api.types.is_numeric_dtype(table[column]):
        codes, categories = pd.factorize(table[column], sort=True)
        table = table.assign(**{column: np.where(codes < 0, np.nan, codes)})
        axes.set_yticks(range(len(categories)), list(categories))
    for spine, rows in table.groupby("spine"):
        colour = tuple(0.8 * component for component in get_spine_colour(int(str(spine))))
        is_selected = spine == selected_spine
        style: dict[str, Any] = {"lw": 1 + is_selected, "alpha": 1 if is_selected or selected_spine is None else 0.4}
        axes.plot(times, rows[column].astype(float), ".-", color=colour, label=f"{spine}", gid=str(spine), **style)
        if is_selected and f"{column}_low" in rows:
            axes.fill_between(times, rows[f"{column}_low"], rows[f"{column}_high"], color=colour, alpha=0.25, lw=0)
    if result.experiment:
        axes.axvline(
            float(np.interp(result.experiment.stimulus, result.series.frame_times, times)), c="grey", lw=0.8, ls=":"
        )
    axes.set(xlabel=time_label, ylabel=_format_axis_label(column, result))
    if 0 < table.spine.nunique() <= _MAX_LEGEND_ENTRIES:
        axes.legend(title="Spine", frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))


def _format_axis_label(column: str, result: Result) -> str:
    """Return the axis label of `column`, with its unit."""
    units = _COLUMN_PATTERNS_BY_UNIT | ({"µm²": "area"} if result.series.pixel_size else {})
    unit = next((f" ({unit})" for unit, columns in units.items() if re.fullmatch(columns, column)), "")
    label = re.sub(r"(?<=channel)(?=\d)|_", " ", column.removesuffix("_um3"))
    if "of shaft" in unit:
        label = label.replace("volume", "relative volume")
    label = label.capitalize()
    return re.sub("[dD]ff$", "ΔF/F₀", label) + unit


def _draw_volume(axes: Axes, result: Result, tables: Tables, selected_spine: int | None) -> None:
    _draw_column("volume" if result.object_kind.is_spine else "area", axes, result, tables, selected_spine)
    axes.set_ylim(bottom=0)


def _draw_change(axes: Axes, result: Result, tables: Tables, selected_spine: int | None) -> None:
    """Plot ΔV/V₀ against time for each spine, with the mean ± SEM of each role."""
    table = tables["change"]
    experiment = result.experiment
    assert experiment
    for (spine, role), rows in table.groupby(["spine", "role"]):
        style: dict[str, Any] = (
            {"lw": 1.5, "ls": "--", "marker": "."} if spine == selected_spine else {"lw": 0.6, "alpha": 0.35}
        )
        axes.plot(rows.time, 100 * rows.change, color=ROLE_COLOURS[str(role)], gid=str(spine), **style)
    for role, colour in ROLE_COLOURS.items():
        rows = table[table.role == role]
        if spine_count := rows.dropna(subset="change").spine.nunique():
            changes = rows.groupby("time").change
            mean = 100 * changes.agg("mean")
            standard_error = 100 * changes.agg("sem")
            axes.plot(mean.index, mean, color=colour, lw=2, label=f"{role} ({spine_count})")
            axes.fill_between(mean.index, mean - standard_error, mean + standard_error, color=colour, alpha=0.2, lw=0)
    limits = axes.get_xlim()
    for window in (experiment.transient, experiment.sustained):
        axes.axvspan(*window, color="grey", alpha=0.08, lw=0)
    axes.axvline(0, color="grey", lw=0.8, ls=":")
    axes.set(xlabel=f"After the stimulus ({result.series.time_unit})", ylabel="ΔV/V₀ (%)", xlim=limits)
    _add_legend(axes)


def _draw_distance(axes: Axes, result: Result, tables: Tables, selected_spine: int | None) -> None:
    """Plot the transient and sustained changes against the distance from the stimulated spine."""
    for name, marker, colour in (("transient", "o", "#e69f00"), ("sustained", "s", "#009e73")):
        axes.plot([], [], marker, color=colour, label=name)
        rows = tables["plasticity"]
        for spine, distance, change in zip(rows.spine, rows.distance, rows[name], strict=True):
            axes.plot(
                distance,
                100 * change,
                marker,
                color=colour,
                ms=10 if spine == selected_spine else 5,
                gid=str(spine),
            )
    axes.axhline(0, color="grey", lw=0.8, ls=":")
    axes.set(xlabel="From the stimulated spine (µm)", ylabel="ΔV/V₀ (%)")
    _add_legend(axes)


def _make_dendrite_plotter(name: str, columns: Mapping[str, str], label: str) -> Callable[..., None]:
    """Return a function that plots the table `name` per dendrite. `columns` maps to line formats."""

    def draw_plot(axes: Axes, result: Result, tables: Tables, selected_spine: int | None) -> None:
        times, time_label = _compute_time_axis(result)
        selected_rows = tables["measurements"].query(f"spine == {selected_spine or 0}")
        selected_dendrites = selected_rows.dendrite.dropna().tolist()[:1] if "dendrite" in selected_rows else []
        for index, (dendrite, rows) in enumerate(tables[name].dropna(subset="dendrite").groupby("dendrite")):
            for column, line_format in columns.items():
                text = f"dendrite {dendrite}" + (f", {column.replace('_', ' ')}" if len(columns) > 1 else "")
                style = "steps-post" if name == "survival" else "default"
                axes.plot(
                    times,
                    rows[column],
                    line_format,
                    color=f"C{index}",
                    label=text,
                    drawstyle=style,
                    lw=1.2 + (dendrite in selected_dendrites),
                )
        axes.set(xlabel=time_label, ylabel=label, ylim=(0, 1.1 * axes.get_ylim()[1]))
        _add_legend(axes)

    return draw_plot


def _draw_cohorts(axes: Axes, result: Result, tables: Tables, selected_spine: int | None) -> None:
    """Plot the survival curve of each cohort on each dendrite."""
    table = tables["cohorts"].dropna(subset="dendrite")
    unit = result.time_axis.time_unit
    for index, (dendrite, dendrite_rows) in enumerate(table.groupby("dendrite")):
        for cohort, rows in dendrite_rows.groupby("cohort"):
            label_prefix = f"dendrite {dendrite}, " * (table.dendrite.nunique() > 1)
            axes.plot(
                rows[unit],
                rows.survival,
                marker=".",
                ls=("-", "--", ":", "-.")[index % 4],
                color=_COHORT_COLOURS[str(cohort)],
                label=f"{label_prefix}{cohort} ({rows.at_risk.iloc[0]})",
                drawstyle="steps-post",
            )
    axes.set(xlabel=f"Since first seen ({unit.rstrip('s')}s)", ylabel="Surviving share", ylim=(-0.02, 1.05))
    _add_legend(axes)


def _add_legend(axes: Axes) -> None:
    if 0 < len(axes.get_legend_handles_labels()[0]) <= _MAX_LEGEND_ENTRIES:
        axes.legend(frameon=False, fontsize="small", handlelength=_LEGEND_HANDLE_LENGTH)


_DRAW_FUNCTIONS = {
    "volume": _draw_volume,
    "change": _draw_change,
    "distance": _draw_distance,
    "density": _make_dendrite_plotter("turnover", {"density": ".-"}, "Spines per µm"),
    "turnover": _make_dendrite_plotter(
        "turnover", {"gain_rate": "^-", "loss_rate": "v--"}, "Share of the spines before"
    ),
    "survival": _make_dendrite_plotter("survival", {"survival": ".-"}, "Surviving share"),
    "cohorts": _draw_cohorts,
}


def _draw_days(result: Result, figure: Figure) -> None:
    """Draw the aligned sessions above the density, the rates, and the survival curves."""
    import matplotlib

    width_inches, height_inches = figure.get_size_inches()
    panels_height_inches = height_inches - _DAYS_CURVES_HEIGHT_INCHES
    image_panel, curve_panel = figure.subfigures(
        2, squeeze=False, height_ratios=(panels_height_inches, _DAYS_CURVES_HEIGHT_INCHES)
    ).flat
    draw_turnover_figure(image_panel, result, (width_inches, panels_height_inches))
    tables = result.tables()
    with matplotlib.rc_context({"font.size": FONT_SIZE_POINTS, "lines.markersize": 4, "axes.linewidth": 0.6}):
        all_axes = curve_panel.subplots(1, 4)
        density_axes, rate_axes, survival_axes, cohort_axes = all_axes
        for axes, name in zip(all_axes, ("density", "turnover", "survival", "cohorts"), strict=True):
            _DRAW_FUNCTIONS[name](axes, result, tables, None)
            axes.tick_params(labelsize=FONT_SIZE_POINTS, width=0.6)
            for line in axes.lines:
                line.set_clip_on(False)  # a marker at 0 lies on the axis
                line.set_in_layout(False)
            if legend := axes.get_legend():
                legend.remove()
        rate_axes.set_xlim(density_axes.get_xlim())
        cohort_axes.set(ylabel="Survival by cohort", ylim=(0, 1.05))
        rate_axes.set_ylabel("Fraction of the previous spines")
        survival_axes.set(ylabel="Survival of the first day's spines", ylim=(0, 1.05))
        if len(density_axes.lines) == 1:  # with one dendrite, colour is free to repeat the arrowheads'
            for line in (*density_axes.lines, *survival_axes.lines):
                line.set_color("black")
            for line, style in zip(rate_axes.lines, EVENT_STYLES.values(), strict=True):
                line.set_color(style.colour)
        _add_legend_above(rate_axes, dict(zip(("gained", "lost"), rate_axes.lines, strict=False)))
        if len(density_axes.lines) > 1:
            _add_legend_above(density_axes, {str(line.get_label()): line for line in density_axes.lines})
        # The lines of several dendrites differ in style alone, so each cohort is listed once.
        is_single = len(density_axes.lines) == 1
        cohort_lines = {
            str(line.get_label()) if is_single else str(line.get_label()).split()[-2]: line
            for line in cohort_axes.lines
        }
        _add_legend_above(cohort_axes, cohort_lines)
        first_counts = tables["survival"].query("frame == 0").dropna(subset="dendrite").at_risk
        survival_axes.set_title(textwrap.fill(f"n = {', '.join(map(str, first_counts))}", 24), size=FONT_SIZE_POINTS)


def _add_legend_above(axes: Axes, lines_by_label: Mapping[str, Any]) -> None:
    """Add a legend above `axes`, where it covers no curve, unless it would be too long."""
    if 0 < len(lines_by_label) <= _MAX_DAYS_LEGEND_ENTRIES:
        axes.legend(
            lines_by_label.values(),
            lines_by_label.keys(),
            frameon=False,
            loc="lower left",
            bbox_to_anchor=(0, 1),
            borderaxespad=0,
            labelspacing=0.2,
            handlelength=_LEGEND_HANDLE_LENGTH,
        )


def list_exported_plots(has_stimulus: bool) -> list[str]:
    """Return the names of the plots that an export writes.

    Parameters
    ----------
    has_stimulus : bool
        Whether to include the plots of a plasticity experiment.
    """
    return [
        name for name in (*_DRAW_FUNCTIONS, "figure") if has_stimulus or name not in ("change", "distance", "figure")
    ]


def list_available_plots(result: Result) -> list[str]:
    """Return every name that `make_plot` accepts.

    Parameters
    ----------
    result : Result
        Each of its measurement columns can be plotted against time.
    """
    tables = result.tables()
    columns = [*tables["measurements"], *tables.get("change", ())]
    columns = sorted(map(str, columns), key=lambda column: not re.fullmatch(r".*(dff|ratio)", column))
    key_columns = ("spine", "frame", "seconds", "time", "role")
    names = list_exported_plots(bool(result.experiment)) + ["days"] * has_multiple_sessions(result)
    names += ["dendrites", "profile"] * result.object_kind.is_spine + columns
    return list(dict.fromkeys(name for name in names if name not in key_columns))


def make_plot(name: str, result: Result, selected_spine: int | None = None) -> FigureSpecification:
    """Return a plot, to be drawn on demand.

    Parameters
    ----------
    name : str
        One of `list_available_plots(result)`. For a single frame, "figure" stands for "dendrites".
    result : Result
        The measured project.
    selected_spine : int or None
        Spine to highlight.

    Raises
    ------
    InputError
        If the plot is not available, or `selected_spine` does not exist.
    """
    if name == "figure" and len(result.series) == 1 and result.object_kind.is_spine:
        name = "dendrites"
    if name not in (names := list_available_plots(result)):
        if not result.experiment and (name in list_exported_plots(True) or name.endswith("dff")):
            raise InputError(t"The plot {name} needs the time of the stimulus. Give {Option('stimulus')}.")
        raise InputError(f"There is no plot named {name!r}. Choose from: {', '.join(names)}.")
    if selected_spine is not None and selected_spine not in result.state.seeds:
        raise InputError(f"There is no spine {selected_spine}.")
    if name == "figure":
        return make_plasticity_figure(result)
    if name == "dendrites":
        return make_dendrite_figure(result)
    if name == "profile":
        return FigureSpecification(lambda figure: draw_density_profile(figure.subplots(), result))
    if name == "days":
        width_inches, max_height_inches = _DAYS_MAX_SIZE_INCHES
        height_inches = compute_panels_height(result, width_inches, max_height_inches - _DAYS_CURVES_HEIGHT_INCHES)
        return FigureSpecification(
            partial(_draw_days, result), (width_inches, height_inches + _DAYS_CURVES_HEIGHT_INCHES)
        )
    draw_plot = _DRAW_FUNCTIONS.get(name, partial(_draw_column, name))
    return FigureSpecification(lambda figure: draw_plot(figure.subplots(), result, result.tables(), selected_spine))
