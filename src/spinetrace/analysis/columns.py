"""The columns of the measurements table, each declared once, in the table's order.

The table, the NWB export and the lists in docs/measurements.md are built from these declarations. After changing one,
run `python scripts/write_column_lists.py`.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

Section = Literal["columns", "flags", "terms"]

_CHANNEL_PLACEHOLDER = "channelN_"
_CHANNEL_PREFIX = re.compile(r"^channel\d+_")
_MARKDOWN_LINK = re.compile(r"\[(.+?)\]\(.+?\)")
_ASCII_SYMBOLS = str.maketrans({"µ": "u", "²": "^2", "³": "^3"})


@dataclass(frozen=True)
class Column:
    """The declaration of one column.

    Attributes
    ----------
    name : str
        The header. A name that starts with `channelN_` is a template for one column in each other channel.
    unit : str
        Empty for identifiers, text, flags and probabilities.
    description : str
        The definition, in Markdown.
    decimals : int or None
        The table rounds the values to this many decimal places. None leaves them as they are.
    section : {"columns", "flags", "terms"}
        The list in the manual that shows the column.
    is_trace : bool
        Whether the NWB export also writes the column as a time series.
    """

    name: str
    unit: str
    description: str
    decimals: int | None = None
    section: Section = "columns"
    is_trace: bool = False

    @property
    def is_channel_template(self) -> bool:
        """Whether the table has a copy of this column for each other channel."""
        return self.name.startswith(_CHANNEL_PLACEHOLDER)

    @property
    def ascii_unit(self) -> str:
        """The unit as NWB files spell it, such as `um^3`."""
        return self.unit.translate(_ASCII_SYMBOLS)

    @property
    def plain_description(self) -> str:
        """The description without Markdown, for exported files."""
        return _MARKDOWN_LINK.sub(r"\1 in Spinetrace's manual", self.description).replace("`", "")

    def bind_channel(self, channel_number: int) -> Self:
        """Return this template's column for the channel `channel_number`."""
        return replace(self, name=self.name.replace(_CHANNEL_PLACEHOLDER, f"channel{channel_number}_"))

    def round_values(self, values: Any) -> Any:
        """Return the sequence `values` at the precision that the table shows."""
        return values if self.decimals is None else np.round(values, self.decimals)


ColumnValues = dict[Column, Any]
"""A sequence of unrounded values for each column, with one value a row."""

SPINE = Column("spine", "", "The spine's number")
FRAME = Column("frame", "", "The frame's index, counted from 0")
SECONDS = Column("seconds", "s", "The frame's acquisition time. Only if the times are known")
Y = Column("y", "pixels", "Row of the centre of the head", 3)
X = Column("x", "pixels", "Column of the centre of the head", 3)
Z = Column("z", "slices", "Slice of the centre of the head. Only for z-stacks", 3)
STATE = Column("state", "", "`present`; `absent` (looked for, not there); `unobservable`. Empty after a cancelled run")
VOLUME = Column(
    "volume",
    "µm² of shaft",
    "Relative volume: `intensity` over `reference`, times the pixel area. See [Volume](#volume)",
    6,
    is_trace=True,
)
AREA = Column("area", "µm²", "Area inside the outline", 5)
SATURATED = Column(
    "saturated",
    "",
    "The spine, or the shaft beside it, is at the detector's ceiling. The volume is then less certain",
    section="flags",
)
CONFIDENCE = Column(
    "confidence",
    "",
    "The probability that the outline is usable, with a Dice coefficient of 0.7 or more against an expert's; or that "
    "an absent spine is gone. The window counts values under 0.6 as doubtful. Checked outlines have 1",
    5,
)
PRESENCE = Column(
    "presence", "", "The probability that the spine exists in this frame. 1 or 0 where you set the state", 4
)
EVENT_PROBABILITY = Column(
    "event_probability",
    "",
    "Where the spine is missing, in a series of several imaging sessions: the probability of its nearest gain or loss",
    3,
)
EFFECTIVE_PARTICLES = Column(
    "effective_particles", "", "The effective sample size of the particle filter's main mode", 1
)
EDITED = Column(
    "edited",
    "",
    "The user changed the row: `drawn`, `accepted`, or `marked` (the user set the state). Empty for the tracker's own",
    section="flags",
)
EXCLUDED = Column("excluded", "", "The user's reason for excluding the spine")
CLASS = Column(
    "class",
    "",
    "`mushroom`, `stubby`, `thin` or `filopodium`, by the outline network, from the image. One outlying frame does "
    "not change it; a lasting change does",
)
CLASS_PROBABILITY = Column("class_probability", "", "The probability of `class`", 3)
VOLUME_LOW = Column("volume_low", VOLUME.unit, "Lower end of a 90% interval for `volume`", 6)
VOLUME_HIGH = Column("volume_high", VOLUME.unit, "Upper end of a 90% interval for `volume`", 6)
HEAD_WIDTH = Column(
    "head_width",
    "µm",
    "Full width at half maximum across the head, blur included. Empty if a neighbour keeps the fluorescence from "
    "falling to half",
    3,
)
LENGTH = Column("length", "µm", "From the shaft's edge to the tip, along the line from base to head", 3)
NECK_LENGTH = Column(
    "neck_length",
    "µm",
    "From the shaft's edge to where the outline widens into the head, as a median over five frames of a session. "
    "0 if it never narrows to 3/4 of the head",
    3,
)
DENDRITE = Column("dendrite", "", "The parent shaft's number, longest first")
POSITION = Column(
    "position", "µm", "Distance along the parent shaft from its left or upper end. In a z-stack, along its 3D line", 2
)
TREE = Column("tree", "", "The connected [dendrite tree](dendrites.md) that the spine is on, longest first")
BRANCH = Column("branch", "", "The branch of that tree, between two forks or ends. Empty for a spine on no branch")
PATH_DISTANCE = Column("path_distance", "µm", "Distance along the tree from its root to the spine's base", 2)
NEIGHBOUR_DISTANCE = Column(
    "neighbour_distance",
    "µm",
    "Distance [along the tree](dendrites.md#along-the-dendrite) from the spine's base to that of the nearest other "
    "spine in this frame. Empty if an unobservable spine is nearer",
    2,
)
INTENSITY = Column(
    "intensity",
    "a.u.",
    "The spine's integrated fluorescence: its grey values summed, less the background, the shaft and other spines",
    2,
    is_trace=True,
)
CHANNEL_INTENSITY = Column(
    "channelN_intensity", INTENSITY.unit, "`intensity` in channel N, through the same weights", 6, is_trace=True
)
CHANNEL_VOLUME = Column(
    "channelN_volume", VOLUME.unit, "`volume` in channel N, through the same weights", 6, is_trace=True
)
CHANNEL_RATIO = Column(
    "channelN_ratio",
    "ratio",
    "`channelN_intensity` over `intensity`. The ratio of the two volumes is the enrichment over the shaft",
    6,
    is_trace=True,
)
AT_EDGE = Column(
    "at_edge",
    "",
    "Part of the spine's fluorescence lies outside the field of view, or on missing or NaN pixels",
    section="flags",
)
OUT_OF_FOCUS = Column(
    "out_of_focus",
    "",
    "The head is in the stack's first or last slice, or the plane has 0.2 µm (σ) more blur than is typical of its "
    "series",
    section="flags",
)
TOUCHING = Column("touching", "", "An outlined neighbour's fluorescence overlaps the spine's", section="flags")
NECK_WIDTH = Column(
    "neck_width",
    "µm",
    "Diameter of a cylinder that looks as wide as the neck. Only for a clear neck that is twice as long and 1.3 times "
    "as wide as the PSF, so most spines have none",
    3,
)
PROTRUSION = Column("protrusion", "µm", "How far the tip stands out beyond the shaft's edge, seen from above", 3)
VOLUME_UM3 = Column("volume_um3", "µm³", "Absolute volume. Only for z-stacks: see [Stacks](#stacks)", 5, is_trace=True)
LENGTH_3D = Column(
    "length_3d", "µm", "From the shaft's surface to the tip. Only for z-stacks: see [Stacks](#stacks)", 3
)
NO_VOLUME = Column(
    "no_volume",
    "",
    "Why a present spine has no volume: `no shaft`, `cut off`, `edge of the stack`, `saturated` or `too faint`",
)
VOLUME_PLAIN = Column(
    "volume_plain", VOLUME.unit, "Relative volume from the unweighted sum inside the label", 6, "terms"
)
WEIGHTED_SUM = Column(
    "weighted_sum",
    "a.u.",
    "The file's grey values, times a Gaussian of σ 0.3 µm and height 1 at `y`, `x`. Missing pixels have no weight",
    3,
    "terms",
)
CLIPPED_INTENSITY = Column(
    "clipped_light", "a.u.", "What a Gaussian through the head's flanks puts above the detector's ceiling", 3, "terms"
)
BACKGROUND = Column("background", "a.u.", "The background, summed with the weights of `weighted_sum`", 3, "terms")
SHAFT_INTENSITY = Column(
    "shaft_light", "a.u.", "The fitted shafts, summed with the weights of `weighted_sum`", 3, "terms"
)
NEIGHBOUR_INTENSITY = Column(
    "neighbour_light",
    "a.u.",
    "The other outlined spines, summed with the weights of `weighted_sum`. Each is taken to extend no further than a "
    "head of σ 0.3 µm",
    3,
    "terms",
)
PLAIN_SUM = Column("plain_sum", "a.u.", "The grey values inside the label, which is Fiji's RawIntDen", 3, "terms")
PLAIN_BACKGROUND = Column("plain_background", "a.u.", "The background of as many pixels as the label has", 3, "terms")
APERTURE_FACTOR = Column(
    "aperture_factor",
    "ratio",
    "The spine's total fluorescence over the part that the weights collect. It allows for missing pixels, and for the "
    "frame's own blur",
    6,
    "terms",
)
REFERENCE = Column(
    "reference",
    "a.u.",
    "The shaft's peak fluorescence: its typical value at the spine's base, times this frame's gain over 4 µm to each "
    "side",
    5,
    "terms",
)
PHOTOMETRY = Column("photometry", "", "The version that measured the row. See [Older projects](#older-projects)")
UNCOUNTED = Column(
    "uncounted",
    "",
    "Why the spine is left out of density and turnover: `off the stretch`, `too little protrusion` or `off the tree`. "
    "Only if stretches were chosen, or the dendrite tree was corrected or loaded",
)

COLUMNS = tuple(value for value in list(globals().values()) if isinstance(value, Column))
"""Every column above, in order of declaration."""
APERTURE_TERM_COLUMNS = (WEIGHTED_SUM, CLIPPED_INTENSITY, BACKGROUND, SHAFT_INTENSITY, NEIGHBOUR_INTENSITY)
"""In the order of the fields of `ApertureTerms`."""
_COLUMNS_BY_NAME = {column.name: column for column in COLUMNS}


def get_column(name: str) -> Column:
    """Return the declaration of a column of the measurements table.

    Parameters
    ----------
    name : str
        A header of the table. For a channel's column, such as `channel1_volume`, the template is returned.

    Raises
    ------
    KeyError
        If no such column is declared.
    """
    return _COLUMNS_BY_NAME[_CHANNEL_PREFIX.sub(_CHANNEL_PLACEHOLDER, name)]


def build_table(values: Mapping[Column, Any], channel_numbers: Iterable[int] = ()) -> pd.DataFrame:
    """Return a table with the columns of `values`, in the declared order and at the declared precision.

    Parameters
    ----------
    values : mapping of Column to sequence
        Unrounded values, all of one length.
    channel_numbers : iterable of int
        The channels whose columns `values` may have.

    Raises
    ------
    ValueError
        If a key of `values` is not a declared column.
    """
    declared_columns = _expand_channel_templates(sorted(channel_numbers))
    ordered_columns = sorted(values, key=declared_columns.index)
    return pd.DataFrame({column.name: column.round_values(values[column]) for column in ordered_columns})


def _expand_channel_templates(channel_numbers: list[int]) -> list[Column]:
    """Return `COLUMNS` with the run of channel templates repeated for each channel."""
    expanded_columns: list[Column] = []
    for is_template, group in groupby(COLUMNS, lambda column: column.is_channel_template):
        if is_template:
            templates = list(group)
            expanded_columns += [template.bind_channel(number) for number in channel_numbers for template in templates]
        else:
            expanded_columns += group
    return expanded_columns
