"""Colours spines by their number, or by a column of the measurements table."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from spinetrace.analysis import columns
from spinetrace.plotting.overlays import get_spine_colour

type Colour = tuple[float, float, float]
NUMBER_COLUMN = columns.SPINE.name
MISSING_COLOUR: Colour = (0.4, 0.4, 0.4)
# From Okabe and Ito's palette, which readers with colour blindness can tell apart.
CLASS_COLOURS: dict[str, Colour] = {
    "mushroom": (0.90, 0.62, 0.0),
    "stubby": (0.34, 0.71, 0.91),
    "thin": (0.0, 0.62, 0.45),
    "filopodium": (0.80, 0.47, 0.65),
}
_IDENTIFIER_COLUMNS = ("dendrite", "branch", "photometry")  # numbers with no order
_RANGE_PERCENTILES = 2, 98  # so that one outlier does not take the whole colour scale
_COLORMAP_NAME = "plasma"
_COLORMAP_RANGE = 0.15, 1.0  # its darkest colours would vanish on a black canvas
_GRADIENT_STOP_COUNT = 9


@dataclass(frozen=True)
class SpineColouring:
    """The colour of each spine in one frame, and the legend.

    Attributes
    ----------
    colours : dict of int to Colour
        RGB from 0 to 1, by spine. A spine without a value has `MISSING_COLOUR`.
    legend : dict of str to Colour
        The categories. For a numeric column, the labels of the lower and the upper limit.
    gradient : list of Colour
        Evenly spaced colours between those limits. Empty unless the column is numeric.
    """

    colours: dict[int, Colour]
    legend: dict[str, Colour] = field(default_factory=dict)
    gradient: list[Colour] = field(default_factory=list)


def list_colour_columns(measurements: pd.DataFrame) -> list[str]:
    """Return the columns of `measurements` that have values to colour by, starting with the number and the class."""
    names = [str(name) for name in measurements if measurements[name].notna().any()]
    names = [name for name in names if name not in (columns.FRAME.name, columns.SECONDS.name)]
    return sorted(names, key=lambda name: (name != NUMBER_COLUMN, name != columns.CLASS.name))


def compute_spine_colours(measurements: pd.DataFrame, column: str, frame: int) -> SpineColouring:
    """Map a column to colours. The scale covers all frames, so that a colour means the same in each.

    Parameters
    ----------
    measurements : DataFrame
        The measurements table.
    column : str
        One of its columns.
    frame : int
        The frame whose values are mapped.
    """
    all_values = measurements[column].dropna()
    values = measurements[measurements.frame == frame].set_index("spine", drop=False)[column]
    spines: list[int] = values.index.tolist()
    if column == NUMBER_COLUMN:
        return SpineColouring({spine: get_spine_colour(spine) for spine in spines})
    is_numeric = pd.api.types.is_numeric_dtype(all_values) and not pd.api.types.is_bool_dtype(all_values)
    if is_numeric and len(all_values) and column not in _IDENTIFIER_COLUMNS:
        low, high = np.percentile(all_values.to_numpy(float), _RANGE_PERCENTILES)
        fractions = (values.to_numpy(float, na_value=np.nan) - low) / (high - low or 1)
        gradient = _map_fractions(np.linspace(0, 1, _GRADIENT_STOP_COUNT))
        unit = columns.get_column(column).unit
        legend = {f"≤ {low:.3g}": gradient[0], f"≥ {high:.3g} {unit}".strip(): gradient[-1]}
        return SpineColouring(dict(zip(spines, _map_fractions(fractions), strict=True)), legend, gradient)
    palette = {
        category: CLASS_COLOURS.get(category) or get_spine_colour(int(category) if is_numeric else index)
        for index, category in enumerate(sorted(all_values.unique()), 1)
    }
    legend = {f"{category:g}" if is_numeric else str(category): colour for category, colour in palette.items()}
    colours = [MISSING_COLOUR if pd.isna(value) else palette[value] for value in values]
    return SpineColouring(dict(zip(spines, colours, strict=True)), legend)


def _map_fractions(fractions: np.ndarray) -> list[Colour]:
    """Return the colormap's colour at each fraction from 0 to 1, and `MISSING_COLOUR` for NaN."""
    from matplotlib import colormaps

    colormap = colormaps[_COLORMAP_NAME].with_extremes(bad=MISSING_COLOUR)
    rgba = colormap(np.interp(fractions, (0, 1), _COLORMAP_RANGE))
    return [(red, green, blue) for red, green, blue, _ in rgba.tolist()]
