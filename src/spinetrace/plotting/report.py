"""Writes the report of one series as a self-contained HTML page."""

import base64
import io
from collections import Counter
from functools import lru_cache, partial
from importlib.metadata import version
from pathlib import Path

import jinja2
import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from spinetrace.analysis.results import Result
from spinetrace.analysis.review import list_low_confidence_keys, list_warnings
from spinetrace.analysis.spatial import MIN_GROWTH_RATIO
from spinetrace.analysis.straightening import straighten_branches
from spinetrace.core.image.corrections.summary import describe_methods
from spinetrace.core.messages import Message, format_message
from spinetrace.core.option_flags import format_flag
from spinetrace.core.tracking.confidence import REVIEW_CONFIDENCE_THRESHOLD
from spinetrace.plotting.dendrite_figure import make_straightened_figure
from spinetrace.plotting.overlays import render_spine_crop
from spinetrace.plotting.plots import list_exported_plots, make_plot

_TILE_SIDE_PX = 88
_MAX_TILE_COUNT = 10  # per filmstrip
_MAX_FILMSTRIP_COUNT = 500  # limits the file size
_MAX_STRAIGHTENED_COUNT = 100  # limits the time and the file size
_STRAIGHTENED_DPI = 200
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("spinetrace.plotting", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    # A report names options as the command does, whichever interface wrote it.
    finalize=lambda value: format_message(value, format_flag) if isinstance(value, Message) else value,
)


def write_report(result: Result, path: Path) -> None:
    """Write the report: warnings, plots, tables, a methods paragraph and filmstrips.

    Parameters
    ----------
    result : Result
        The measured project.
    path : Path
        The HTML file. Overwritten unconditionally.
    """
    table = result.measurements
    state = result.state
    edited_frames = (
        table.dropna(subset="edited").groupby(["spine", "edited"]).frame.agg(lambda frames: ", ".join(map(str, frames)))
    )
    plot_names = list_exported_plots(result.experiment is not None) if result.object_kind.is_spine else ["volume"]
    if result.tree.branches:
        plot_names = ["dendrites"] if len(result.series) == 1 else [*plot_names, "profile"]
    page = TEMPLATES.get_template("report.html.jinja").render(
        result=result,
        tables=result.tables(),
        excluded=pd.DataFrame(sorted(state.exclusions.items()), columns=["spine", "reason"]),
        edited=edited_frames.rename("in frames").reset_index(),
        sources=Counter(segmentation.source for segmentation in state.segmentations.values()),
        photometries=sorted(table.photometry.dropna().astype(int).unique()) if "photometry" in table else [],
        corrections=describe_methods(result.series),
        blur=result.psf_sigma_um,
        low_confidence_count=len(list_low_confidence_keys(state)),
        confidence_threshold=REVIEW_CONFIDENCE_THRESHOLD,
        warnings=list_warnings(state, result.series),
        settings={
            name: value for name, value in vars(result.settings).items() if name != "threads" and value is not None
        },
        version=version("napari-spinetrace"),
        plots={name: base64.b64encode(make_plot(name, result).encode_figure("svg")).decode() for name in plot_names},
        straightened=_encode_straightened_images(result),
        min_growth_ratio=MIN_GROWTH_RATIO,
        filmstrips={spine: _encode_jpeg(filmstrip) for spine, filmstrip in _render_filmstrips(result).items()},
    )
    path.write_text(page, encoding="utf-8")


def _encode_jpeg(image: Image.Image) -> str:
    """Return `image` as a base64-encoded JPEG."""
    buffer = io.BytesIO()
    image.save(buffer, format="JPEG", quality=90)
    return base64.b64encode(buffer.getvalue()).decode()


def _encode_straightened_images(result: Result) -> dict[int, str]:
    """Return the straightened image of each branch as a base64-encoded JPEG, by the branch's number."""
    if not result.tree.branches:
        return {}
    images = {}
    for straightened in straighten_branches(result, list(result.tree.branches.values())[:_MAX_STRAIGHTENED_COUNT]):
        buffer = io.BytesIO()
        with make_straightened_figure(straightened).open_figure(_STRAIGHTENED_DPI) as figure:
            figure.savefig(buffer, format="jpeg", pil_kwargs={"quality": 90, "subsampling": 0})
        images[straightened.branch.number] = base64.b64encode(buffer.getvalue()).decode()
    return images


def _render_filmstrips(result: Result) -> dict[int, Image.Image]:
    """Return a row of crops from evenly spaced frames for each spine."""
    frames = np.unique(np.linspace(0, len(result.series) - 1, _MAX_TILE_COUNT).round().astype(int)).tolist()
    spines = sorted(result.state.seeds)[:_MAX_FILMSTRIP_COUNT]
    filmstrips = {spine: Image.new("RGB", (len(frames) * _TILE_SIDE_PX, _TILE_SIDE_PX), "white") for spine in spines}
    for column, frame in enumerate(frames):
        get_projection = lru_cache(8)(partial(result.series.compute_max_projection, frame))
        for spine, segmentation in result.state.get_frame_segmentations(frame).items():
            if spine in filmstrips:
                tile = render_spine_crop(
                    result.series,
                    get_projection(segmentation.depth and segmentation.depth.slices),
                    spine,
                    segmentation,
                    _TILE_SIDE_PX - 2,
                )
                text = f"{frame} {segmentation.state * (segmentation.state != 'present')}"
                ImageDraw.Draw(tile).text((2, 0), text, "white", stroke_width=1, stroke_fill="black")
                filmstrips[spine].paste(tile, (column * _TILE_SIDE_PX, 0))
    return filmstrips
