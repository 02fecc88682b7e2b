"""The study's HTML report: its groups, plots and comparisons, and a methods paragraph."""

import base64
from importlib.metadata import version

import pandas as pd

from spinetrace.analysis.mixed_model import MIN_UNIT_COUNT
from spinetrace.plotting.report import TEMPLATES
from spinetrace.study.comparisons import format_plural, list_design_warnings


def render_study_report(comparisons: pd.DataFrame, design: pd.DataFrame, unit: str, plots_svg: bytes) -> str:
    """Return the report as a self-contained HTML page.

    Parameters
    ----------
    comparisons : DataFrame
        The table "comparisons" of `compute_comparisons`.
    design : DataFrame
        From `build_design`.
    unit : str
        The name of the experimental unit, such as "animal".
    plots_svg : bytes
        The group plots, as the contents of an SVG file.
    """
    formatted = comparisons.select_dtypes(float).map("{:.3g}".format, na_action="ignore")
    table = comparisons.assign(**{name: formatted[name] for name in formatted.columns}).dropna(axis=1, how="all")
    return TEMPLATES.get_template("study.html.jinja").render(
        comparisons=table,
        tests=comparisons.p.count(),
        is_paired=(comparisons.design == "paired").any(),
        design=design,
        sizes=design.groupby("group", sort=False).unit.nunique().to_dict(),
        unit=unit,
        units=format_plural(unit),
        min_unit_count=MIN_UNIT_COUNT,
        cautions=list(list_design_warnings(comparisons, design, unit)),
        plots=base64.b64encode(plots_svg).decode(),
        versions={name: version(name) for name in ("napari-spinetrace", "statsmodels")},
    )
