"""Renders one z-stack of a branched dendrite, with the ground truth of its tree and of each spine's branch."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from spinetrace.core.dendrite.tree import DendriteTree
from spinetrace.core.dendrite.tree_operations import find_nearest_node, insert_line, select_nodes
from spinetrace.core.numerics.compiled import Array
from spinetrace.datasets.microscope import Optics, generate_smooth_noise
from spinetrace.datasets.stacks import select_countable_spines
from spinetrace.datasets.tissue import BALL_SPACING_UM, SpineSet, generate_axon, generate_neurite

_MIN_PROTRUSION_UM = 0.4  # of the tip beyond the shaft's edge, as the default of the setting min_protrusion
_TORTUOSITY = 0.15
_CROSSING_OFFSET = 0.28  # from the trunk to the crossing dendrite, as a fraction of the stack's depth


@dataclass(frozen=True, kw_only=True)
class BranchedRecipe:
    """The parameters of a simulated stack.

    Attributes
    ----------
    size : tuple of float
        Depth, height and width in µm.
    pixel_size, z_step : float
        In µm.
    photons : float
        Expected photon count per voxel on the trunk's centre line.
    density : float
        Spines per µm, in all directions around the shafts.
    side_branches : int
        Number of thinner branches, which leave the trunk on alternate sides at 35° to 75°.
    has_crossing : bool
        Whether a second dendrite crosses the trunk at another depth.
    axons : int
        Number of crossing axons.
    random_seed : int
    """

    size: tuple[float, float, float] = (15.0, 32.0, 48.0)
    pixel_size: float = 0.12
    z_step: float = 0.75
    photons: float = 60.0
    density: float = 0.7
    side_branches: int = 2
    has_crossing: bool = True
    axons: int = 0
    random_seed: int = 0


@dataclass(frozen=True)
class BranchedSimulation:
    """A simulated z-stack and its ground truth.

    Attributes
    ----------
    frames : (1, slice_count, height, width) uint16
    tree : DendriteTree
        The centre lines inside the stack. The trunk is rooted at its left end.
    truth : pandas.DataFrame
        A row for each spine whose base and head are inside the stack: spine, frame, the head's z, y and x in voxels,
        branch, path_distance in µm, protruding and counted. A protruding spine's tip is 0.4 µm or more beyond the edge
        of its shaft, seen from above. A counted spine meets the stricter criteria of `StackSimulation`.
    pixel_size, z_step : float
        In µm.
    """

    frames: Array
    tree: DendriteTree
    truth: pd.DataFrame
    pixel_size: float
    z_step: float

    @property
    def seeds(self) -> pd.DataFrame:
        """A seed table with the centre of each protruding spine's head."""
        return self.truth.loc[self.truth.protruding, ["spine", "frame", "z", "y", "x"]].reset_index(drop=True)


def simulate_branched(recipe: BranchedRecipe) -> BranchedSimulation:
    """Render a trunk with side branches and spines, with Poisson and read noise.

    Parameters
    ----------
    recipe : BranchedRecipe
        Equal recipes give identical results.

    Returns
    -------
    BranchedSimulation
    """
    rng = np.random.default_rng(recipe.random_seed)
    voxel_size_um = (recipe.z_step, recipe.pixel_size, recipe.pixel_size)
    shape = np.round(np.divide(recipe.size, voxel_size_um)).astype(int)
    max_point_um = (shape - 1) * voxel_size_um
    shafts = _generate_shafts(rng, recipe)
    tree = DendriteTree.create_empty(voxel_size_um)
    for index, shaft in enumerate(shafts):
        if 0 < index <= recipe.side_branches:
            tree = insert_line(tree, shaft[1:, :4], find_nearest_node(tree, shaft[0, :3])[0], None)
        else:
            tree = insert_line(tree, shaft[:, :4], None, None)

    def is_inside(points_um: Array) -> Array:
        return np.asarray(((points_um >= 0) & (points_um <= max_point_um)).all(1))

    tree = select_nodes(tree, is_inside(tree.points_um))
    balls = [*shafts, *(generate_axon(rng, np.array(recipe.size))[0] for _ in range(recipe.axons))]
    tables = []
    spine_fields = []
    for shaft in shafts:
        spines = SpineSet.from_rng(rng, shaft, round(recipe.density * len(shaft) * BALL_SPACING_UM), size=1.1)
        balls.append(spines.build_balls().reshape(-1, 5))
        spines = spines[is_inside(spines.head_centres) & is_inside(spines.shaft_balls[:, :3])]
        locations = tree.locate_points(spines.shaft_balls[:, :3])
        table = pd.DataFrame(spines.head_centres / voxel_size_um, columns=["z", "y", "x"])
        table["branch"] = tree.branch_numbers[locations.node_indices]
        table["path_distance"] = locations.path_distances_um
        table["protruding"] = spines.compute_protrusions(shaft) + spines.head_radii >= _MIN_PROTRUSION_UM
        tables.append(table)
        spine_fields.append(vars(spines).values())
    truth = pd.concat(tables, ignore_index=True)
    all_spines = SpineSet(*map(np.concatenate, zip(*spine_fields, strict=True)))
    is_present = np.ones((len(truth), 1), bool)
    truth["counted"] = select_countable_spines(all_spines, np.vstack(shafts), is_present, np.array(recipe.size))
    truth.insert(0, "frame", 0)
    truth.insert(0, "spine", truth.index + 1)

    optics = Optics(pixel_size=recipe.pixel_size)
    plane_shape = int(shape[1]), int(shape[2])
    trunk_intensity = optics.render_stack(shafts[0], np.median(shafts[0][:, :1], axis=0), plane_shape).max()
    intensity = optics.render_stack(np.vstack(balls), np.arange(shape[0]) * recipe.z_step, plane_shape)
    intensity /= trunk_intensity
    intensity += 0.03 * np.exp(0.4 * generate_smooth_noise(rng, intensity.shape, 5 / recipe.pixel_size))
    stack = np.round(4 * rng.poisson(recipe.photons * intensity) + rng.normal(100, 3, intensity.shape))
    return BranchedSimulation(stack[None].astype(np.uint16), tree, truth, recipe.pixel_size, recipe.z_step)


def _generate_shafts(rng: np.random.Generator, recipe: BranchedRecipe) -> list[Array]:
    """Return the balls of the trunk, of each side branch from its fork, and of the crossing dendrite."""
    size_um = np.array(recipe.size)
    extent_um = float(np.hypot(*size_um[1:])) / 2 + 4
    trunk_origin_um = size_um * [0.5 - recipe.has_crossing * _CROSSING_OFFSET / 2, 0.5, 0.5]
    trunk_azimuth = rng.normal(0, 0.1)
    trunk = generate_neurite(
        rng, trunk_origin_um, trunk_azimuth, (extent_um, extent_um), rng.uniform(0.42, 0.55), tortuosity=_TORTUOSITY
    )
    shafts = [trunk]
    for index in range(recipe.side_branches):
        fork_x_um = size_um[2] * (0.15 + 0.6 * (index + rng.uniform(0.2, 0.8)) / recipe.side_branches)
        fork_um = trunk[np.abs(trunk[:, 2] - fork_x_um).argmin(), :3]
        azimuth = trunk_azimuth + (-1) ** index * np.radians(rng.uniform(35, 75))
        extents_um = (0, rng.uniform(0.4, 0.9) * size_um[1])
        slope = rng.uniform(-0.15, 0.05 if recipe.has_crossing else 0.15)
        radius_um = rng.uniform(0.3, 0.42)
        shafts.append(
            generate_neurite(rng, fork_um, azimuth, extents_um, radius_um, tortuosity=_TORTUOSITY, slope=slope)
        )
    if recipe.has_crossing:
        origin_um = size_um * [0.5 + _CROSSING_OFFSET / 2, 0.5, rng.uniform(0.3, 0.7)]
        azimuth = np.radians(rng.uniform(35, 145))
        radius_um = rng.uniform(0.32, 0.5)
        shafts.append(
            generate_neurite(rng, origin_um, azimuth, (extent_um, extent_um), radius_um, tortuosity=_TORTUOSITY)
        )
    return shafts
