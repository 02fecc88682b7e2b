"""Creates empty napari layers that are aligned to the image. The project reader uses them too, without Qt."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from napari.layers import Labels, Points
from napari.utils import CyclicLabelColormap, DirectLabelColormap

from spinetrace.plotting.overlays import COLOUR_COUNT, get_spine_colour
from spinetrace.plotting.spine_colours import MISSING_COLOUR, Colour
from spinetrace.project.project import Project
from spinetrace.ui.layer_transforms import get_transform_options
from spinetrace.ui.layers.paintable_labels import PaintableLabels


def get_alignment_options(image: Any, ndim: int) -> dict[str, Any]:
    """Return the constructor options that align a new layer to the image.

    Parameters
    ----------
    image : napari.layers.Image
        The layer that shows the series.
    ndim : int
        The new layer's number of axes.
    """
    return get_transform_options(image, ndim) | {"axis_labels": ("frame", *image.axis_labels)[-ndim:]}


def convert_to_pixels(length_um: float, project: Project) -> int:
    """Return a length as a whole number of image pixels, at least 1.

    Parameters
    ----------
    length_um : float
        The length to convert.
    project : Project
        Gives the pixel size.
    """
    return max(round(length_um / project.series.grid.pixel_size), 1)


def create_labels_colormap(colours: Mapping[int, Colour] | None = None) -> Any:
    """Return the colormap of the Spines layer: `colours`, which are by spine, or by default each number's colour."""
    transparent = 0, 0, 0, 0
    if colours is None:
        opaque_colours = [(*get_spine_colour(spine), 1) for spine in range(1, COLOUR_COUNT + 1)]
        return CyclicLabelColormap(colors=[transparent, *opaque_colours])
    colours_by_label: dict[int | None, Any] = {spine: (*colour, 1) for spine, colour in colours.items()}
    return DirectLabelColormap(color_dict={None: (*MISSING_COLOUR, 1), 0: transparent, **colours_by_label})


def create_labels_layer(project: Project, image: Any) -> Labels:
    """Return the Spines layer, which reads its labels from the project on demand.

    Parameters
    ----------
    project : Project
        Supplies the segmentations.
    image : napari.layers.Image
        The layer to align to.
    """
    alignment = get_alignment_options(image, len(project.series.source_shape))
    layer = Labels(PaintableLabels(project), name="Spines", colormap=create_labels_colormap(), opacity=0.9, **alignment)
    layer.contour = convert_to_pixels(0.04, project)
    layer.brush_size = convert_to_pixels(0.25, project)
    return layer


def create_points_layer(name: str, image: Any, ndim: int, feature: str | None = None, **style: Any) -> Points:
    """Return an empty points layer.

    Parameters
    ----------
    name : str
        The name in napari's layer list.
    image : napari.layers.Image
        The layer to align to.
    ndim : int
        The number of coordinates of a point.
    feature : str, optional
        The integer column that identifies a point. Without one the layer is read-only.
    **style
        Passed to `napari.layers.Points`.
    """
    if feature:
        style |= {"features": pd.DataFrame({feature: np.empty(0, int)}), "feature_defaults": {feature: 0}}
    layer = Points(ndim=ndim, name=name, blending="translucent_no_depth", **style, **get_alignment_options(image, ndim))
    layer.editable = bool(feature)
    return layer
