"""Rebuilds the built-in prior and the samples from the generator. Run it after changing either."""

import tifffile

from spinetrace.datasets.branched import BranchedRecipe, simulate_branched
from spinetrace.datasets.builtin_prior import learn_builtin_prior
from spinetrace.datasets.series import Recipe, simulate
from spinetrace.datasets.stacks import StackRecipe, simulate_stacks
from spinetrace.io.priors import BUILTIN_PRIOR_PATH, write_prior
from spinetrace.io.sample import SAMPLE_BRANCHES, SAMPLE_IMAGE, SAMPLE_SEEDS, SAMPLE_STACK

prior = learn_builtin_prior()
BUILTIN_PRIOR_PATH.unlink()
write_prior(prior, BUILTIN_PRIOR_PATH)

recipe = Recipe(
    frames=20, height=11, width=17, spines=9, steps={4: (6, 2.8), 7: (9, 0.5)}, lives={2: range(13)}, random_seed=11
)
sample = simulate(recipe)
tifffile.imwrite(
    SAMPLE_IMAGE,
    sample.frames,
    imagej=True,
    resolution=(1 / recipe.pixel_size,) * 2,
    compression="zlib",
    metadata={"axes": "TYX", "unit": "um", "finterval": 60, "Info": "Simulated by Spinetrace. Not a real dendrite."},
)
sample.seeds.round().astype(int).to_csv(SAMPLE_SEEDS, index=False)

sample_stacks = simulate_stacks(StackRecipe(size=(9, 12, 30), photons=90, density=0.9, loss_rate=0.18, random_seed=2))
tifffile.imwrite(
    SAMPLE_STACK,
    sample_stacks.frames // 4,  # one count per photon, which compresses better
    imagej=True,
    resolution=(1 / sample_stacks.pixel_size,) * 2,
    compression="zlib",
    metadata={
        "axes": "TZYX",
        "unit": "um",
        "spacing": sample_stacks.z_step,
        "finterval": sample_stacks.times[1],
        "Info": "Simulated by Spinetrace. Not a real dendrite.",
    },
)

branches = simulate_branched(BranchedRecipe(size=(12, 28, 36), photons=90, random_seed=1))
tifffile.imwrite(
    SAMPLE_BRANCHES,
    branches.frames[0] // 4,
    ome=True,  # an ImageJ header cannot tell a single stack from a movie
    compression="zlib",
    metadata={
        "axes": "ZYX",
        "PhysicalSizeX": branches.pixel_size,
        "PhysicalSizeY": branches.pixel_size,
        "PhysicalSizeZ": branches.z_step,
        "Description": "Simulated by Spinetrace. Not a real dendrite.",
    },
)
