"""Maps seeds from their own frames into other frames, through the registration of the series."""

from collections.abc import Mapping

from spinetrace.core.frames.series_model import SeriesModel
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.numerics.compiled import Array


def register_seeds(series_model: SeriesModel, seeds: Mapping[int, Seed], frame: int) -> dict[int, Array]:
    """Return the position of each seed in `frame`, corrected for drift, rotation and deformation.

    Thread-safe. The first call for a frame reads and registers it.

    Parameters
    ----------
    series_model : SeriesModel
        Registration of the series.
    seeds : Mapping[int, Seed]
        Seeds by spine, in any frames.
    frame : int
        Index of the target frame.

    Returns
    -------
    dict[int, Array]
        (y, x) in pixels, shape (2,), by spine. Omits a seed whose frame has no registration with `frame`.
    """
    grid = series_model.series.grid
    positions_px = {}
    for spine, seed in seeds.items():
        position_px = seed.position.yx_px
        if seed.frame == frame:
            positions_px[spine] = position_px
            continue
        source = series_model.get_alignment(seed.frame)
        target = series_model.get_alignment(frame)
        if source.template is target.template:
            template_position = source.warp.apply_inverse(grid.to_grid(position_px))
            positions_px[spine] = grid.to_pixels(target.warp(template_position))
    return positions_px
