"""Runs the experiments of both sources, and writes docs/experiments.md and its figures."""

import argparse
import logging
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import PIL.Image
from cases import compute_dice, read_case
from threadpoolctl import threadpool_limits

import spinetrace
from spinetrace.core.inference.filter import ParticleFilter
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.priors.shapes import ShapePrior
from spinetrace.core.settings import METHODS
from spinetrace.datasets import shape_sets
from spinetrace.datasets.examples import compute_seeds, train_prior
from spinetrace.datasets.shape_sets import LabelSequence, render_with_noise
from spinetrace.io.priors import load_builtin_prior
from spinetrace.plotting.overlays import compute_contrast_limits, render_overlay

DOCS = Path(__file__).parent.parent / "docs"
SETS = {
    "synthetic": shape_sets.generate_synthetic_set(),
    "hands": shape_sets.generate_hand_set(),
    "handwriting": shape_sets.generate_handwriting_set(),
    "cars": shape_sets.generate_car_set(),
}
HAND_FOLD_COUNT, TRIAL_COUNT = 7, 100
BY_METHOD = {method: {"method": method} for method in reversed(METHODS)}
BY_COUPLING = {
    "Chan-Vese": {"method": "chan-vese"},
    "Separate priors": {"coupling": "none"},
    "Coupled shape": {"coupling": "shape"},
    "Coupled shape and pose": {},
}
OPTIONS = {
    "Defaults": {},
    "`smoothing_lag=0`": {"smoothing_lag": 0},
    "`method=static`": {"method": "static"},
    "`coupled_neck=on`": {"coupled_neck": True},
    "`coupled_neck=on`, `coupling=shape`": {"coupled_neck": True, "coupling": "shape"},
    "`intensity_memory=off`": {"intensity_memory": False},
    "`momentum=0.5`": {"momentum": 0.5},
    "`estimate_pose=off`": {"estimate_pose": False},
    "`occlusion=off`": {"occlusion": False},
}
ABLATIONS = {
    "Defaults": {},
    "Defaults, with other random numbers": {"random_seed": 1000},
    "Particles with no sampling noise": {"ablation": "noise"},
    "One Gaussian for the kernel density": {"ablation": "kernels"},
    "No learned transitions": {"ablation": "transitions"},
    "One curve: `method=temporal`": {"method": "temporal"},
    "No shape prior: `method=chan-vese`": {"method": "chan-vese"},
}
TRAINING = {
    "Defaults": (),
    "`augment=off`": (("augment", False),),
    "`distance=l2`": (("distance", "l2"),),
    "`distance=overlap`": (("distance", "overlap"),),
    "`time_points=separate`": (("time_points", "separate"),),
}


def track_with_ablation(*inputs, prior=None, ablation=None, **settings):
    """Call `spinetrace.track`. `ablation` removes "noise", "kernels" or "transitions", which no setting disables."""
    prior = prior or load_builtin_prior()
    if ablation == "kernels":
        prior = reduce_to_gaussian(prior)
    elif ablation == "transitions":
        prior = replace(prior, after=prior.before)
    with ExitStack() as patches:
        for model in ("spine", "generic") if ablation == "noise" else ():
            name = f"spinetrace.core.models.{model}.state_space.ParticleFilter"
            patches.enter_context(patch(name, partial(ParticleFilter, noise_fraction=0.0)))
        return spinetrace.track(*inputs, prior=prior, **settings)


def reduce_to_gaussian(prior: ShapePrior):
    """Return a single-Gaussian prior with the same mean, total variance and change per frame."""
    mean = prior.before.mean(0, keepdims=True)
    first = np.zeros(1, int)
    variance = prior.kernel_size**2 + prior.before.var(0).mean()
    change = prior.kernel_size**2 * (1 - prior.persistence**2) + (prior.after - prior.before).var(0).mean()
    sizes = {"kernel_size": float(variance**0.5), "persistence": float(max(1 - change / variance, 0) ** 0.5)}
    return replace(prior, before=mean, after=mean, representatives=first, classes=first, times=None, **sizes)


@cache
def train_held_out_prior(name, index, training=()):
    """Train on set `name` without item `index`. For the hands, its whole fold is held out."""
    items = SETS[name]
    fold_count = HAND_FOLD_COUNT if name == "hands" else 1000
    class_name = items[index].class_name
    training_items = [item for item_index, item in enumerate(items) if item_index % fold_count != index % fold_count]
    return train_prior(
        [item for item in training_items if name != "handwriting" or item.class_name == class_name], **dict(training)
    )


def make_seed_table(positions):
    """Return a seed table for frame 0, with one spine for each (y, x) in `positions`."""
    return pd.DataFrame(
        [(spine, 0, *position) for spine, position in enumerate(positions, 1)], columns=["spine", "frame", "y", "x"]
    )


def perturb_centroids(sequence: LabelSequence, rng):
    """Return the centroids of `sequence`, each displaced by 3 pixels in a random direction."""
    angles = rng.uniform(0, 2 * np.pi, len(sequence.centroids))
    return sequence.centroids + 3 * np.column_stack([np.sin(angles), np.cos(angles)])


def compute_mean_dice(labels, truth):
    """Return the mean Dice coefficient over all frames and true labels."""
    return np.mean(
        [
            compute_dice(actual == label, expected == label)
            for actual, expected in zip(labels, truth, strict=True)
            for label in np.unique(expected)[1:]
        ]
    )


def render_scene(scene, sequence: LabelSequence, rng):
    """Return the corrupted frames of `scene`, and the slice of the frames to score."""
    labels = sequence.labels
    noise = shape_sets.SYNTHETIC_NOISE
    last_frame = slice(-1, None)
    y, x = np.indices(labels.shape[1:])
    centre = rng.permutation(np.argwhere(labels[-1]))[0]
    disc = np.hypot(y - centre[0], x - centre[1]) < 13
    match scene:
        case "noise":
            return render_with_noise(labels, noise, rng), slice(None)
        case "lost":
            return render_with_noise(sequence.erase_region((3, disc)), noise, rng), last_frame
        case "lost twice":
            return render_with_noise(sequence.erase_region((slice(2, None), disc)), noise, rng), last_frame
        case "occluded":
            return render_with_noise(labels + (disc & (np.arange(4) == 3)[:, None, None]), noise, rng), last_frame
        case "look-alike":
            side = (y > 46) & (x > 29) if sequence.class_name in "ef" else (x > 45) & (np.abs(y - 35.5) < 16)
            return render_with_noise(sequence.erase_region((3, side)), noise / 2, rng), last_frame
        case "hands":
            return render_with_noise(labels, 0.3, rng), slice(None)
        case "fingers lost":
            return render_with_noise(sequence.erase_region(shape_sets.FINGER_OCCLUSION), 0.3, rng), last_frame
        case "ink hidden":
            return render_with_noise(
                sequence.erase_region(np.s_[:, :, centre[1] - 6 : centre[1] + 6]), 0.3, rng
            ), last_frame
        case "ink in noise":
            return render_with_noise(labels, 1.5, rng), last_frame
    return shape_sets.render_street_scene(labels, rng), last_frame


def run_generated_trial(name, scene, index, seed, variants, training=()):
    """Return for each variant: Dice, whether the last frame's class is correct, and an overlay of that frame."""
    sequence = SETS[name][index]
    rng = np.random.default_rng(seed)
    frames, scored_frames = render_scene(scene, sequence, rng)
    positions = (
        perturb_centroids(sequence, rng)
        if sequence.labels.max() > 1
        else [
            (centre_seed.position.y_px, centre_seed.position.x_px) for centre_seed in compute_seeds(sequence).values()
        ]
    )
    prior = train_held_out_prior(name, index % HAND_FOLD_COUNT if name == "hands" else index, training)
    rows = []
    for settings in variants:
        result = track_with_ablation(
            frames, make_seed_table(positions), prior=prior, threads=1, **{"random_seed": seed} | settings
        )
        predicted_class = result.measurements.get("class", pd.Series([None])).iloc[-1]
        segmentations = result.state.get_frame_segmentations(len(frames) - 1)
        tile = render_overlay(
            Patch(0, 0, frames[-1]), segmentations, compute_contrast_limits(frames[-1]), 150 / frames.shape[2], False
        )
        rows.append(
            (
                compute_mean_dice(result.labels[scored_frames], sequence.labels[scored_frames]),
                predicted_class == sequence.class_name,
                tile,
            )
        )
    return rows


def run_aircraft_trial(data_directory, index, variants, training=()):
    """Return (Dice,) for each variant on held-out aircraft `index`."""
    masks, images = (
        sorted((data_directory / "static/aircraft" / subdirectory).iterdir()) for subdirectory in ("masks", "images")
    )
    truth = np.asarray(PIL.Image.open(masks.pop(index)))[None] > 0
    prior = spinetrace.train(masks, objects="generic", **dict(training)).prior
    results = [
        spinetrace.track(images[index], make_seed_table([(34, 33)]), prior=prior, threads=1, **settings)
        for settings in variants
    ]
    return [(compute_mean_dice(result.labels, truth),) for result in results]


def run_brain_trial(data_directory, index, variants, training=()):
    """Return (Dice,) for each variant on slice `index` of the test scan."""
    scan = np.load(data_directory / "brain/test_scan.npz")
    volumes = np.load(data_directory / "brain/training_labels.npz")["labels"]
    masks = [mask for mask in volumes[:, index] if len(np.unique(mask)) == 3]
    prior = spinetrace.train(masks, objects="group", **dict(training)).prior
    truth = scan["labels"][index][None]
    seeds = make_seed_table(perturb_centroids(LabelSequence("", truth), np.random.default_rng(index)))
    results = [
        spinetrace.track(scan["image"][index], seeds, prior=prior, threads=1, **settings) for settings in variants
    ]
    return [(compute_mean_dice(result.labels, truth),) for result in results]


@cache
def train_spine_prior(data_directory, training):
    """Train on the spine masks. `training` holds (setting, value) pairs."""
    return spinetrace.train(data_directory / "masks", pixel_size=0.0193, **dict(training)).prior


def run_spine_trial(case, settings, training=None):
    """Return Dice for each spine and frame of a rendered series, or whether each head matches its annotation in a real
    one.
    """
    series = read_case(case)
    seeds = pd.read_csv(case / "seeds.csv")
    prior = None if training is None else train_spine_prior(case.parent.parent, training)
    options = {"pixel_size": series.pixel_size, "threads": 1, "prior": prior}
    if settings.get("given_last"):
        labels = series.labels * 0
        for frame in range(1, len(labels)):
            pair = series.frames[frame - 1 : frame + 1]
            anchors = series.labels[frame - 1 : frame + 1] * [[[1]], [[0]]]
            labels[frame] = spinetrace.track(pair, anchors=anchors, method="temporal", **options).labels[1]
        return [
            compute_dice(labels[frame] == spine, series.labels[frame] == spine)
            for frame in range(1, len(labels))
            for spine in np.unique(series.labels[frame])[1:]
        ]
    result = track_with_ablation(series.frames, seeds, **options, **settings)
    matched = series.truth[series.truth.spine.isin(seeds.spine)].merge(result.measurements, on=["spine", "frame"])
    if series.labels is not None:
        return [
            compute_dice(result.labels[frame] == spine, series.labels[frame] == spine)
            for spine, frame in zip(matched.spine, matched.frame, strict=True)
        ]
    is_on_target = np.hypot(matched.y_x - matched.y_y, matched.x_x - matched.x_y) * series.pixel_size <= 0.33
    return list((is_on_target & (matched.state == "present"))[matched.frame > 0])


def iterate_digit_rows(data_directory):
    """Yield the name and the class probabilities of each digit image."""
    prior = spinetrace.train(data_directory / "static/digits/masks", objects="generic").prior
    for image in sorted((data_directory / "static/digits/images").iterdir()):
        probabilities = (
            spinetrace.track(image, make_seed_table([(35, 35)]), prior=prior, particles=512)
            .state.segmentations[1, 0]
            .class_probabilities
        )
        ranked = sorted(probabilities.items(), key=lambda item: -item[1])
        yield image.name, ", ".join(f"{name}: {probability:.2f}" for name, probability in ranked if probability >= 0.01)


def format_table(header, rows):
    """Return a Markdown table, with floats to three decimals."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in line) + " |"
        for line in lines
    )


def prepare_worker():
    """Limit a worker process to one thread, and disable its logging."""
    threadpool_limits(1)
    logging.disable()


class ExperimentRunner:
    """Runs trials in `pool` on the files in `data_directory`, and collects tiles for the figures."""

    def __init__(self, pool, data_directory):
        self.pool = pool
        self.data_directory = data_directory
        self.tiles = {}

    def run_trials(self, trial, arguments, column=0):
        """Return for each variant the mean of result `column` over the trials."""
        self.rows = list(self.pool.map(trial, *zip(*arguments, strict=True)))
        return np.mean([[variant[column] for variant in row] for row in self.rows], axis=0).tolist()

    def score_generated(self, name, scene, variants, trials=None, column=0, training=(), montage=None):
        """Return the mean score of each variant on `scene` of set `name`, and add one trial to `montage`."""
        count = len(SETS[name])
        items = sorted((index % count, index) for index in trials or range(count))
        means = self.run_trials(
            run_generated_trial, [(name, scene, *item, list(variants), training) for item in items], column
        )
        if montage:
            self.tiles.setdefault(montage, []).append([variant[2] for variant in self.rows[len(items) * 5 // 8]])
        return means

    def score_aircraft(self, variants, training=()):
        """Return the mean Dice of each variant on the aircraft."""
        return self.run_trials(
            run_aircraft_trial, [(self.data_directory, index, list(variants), training) for index in range(11)]
        )

    def score_brain(self, variants, training=()):
        """Return the mean Dice of each variant on the brain slices."""
        return self.run_trials(
            run_brain_trial, [(self.data_directory, index, list(variants), training) for index in range(12, 21)]
        )

    def score_spines(self, subdirectory, settings, training=None):
        """Return the mean score on every second case in the `subdirectory`."""
        cases = sorted((self.data_directory / subdirectory).iterdir())[::2]
        scores = self.pool.map(run_spine_trial, cases, [settings] * len(cases), [training] * len(cases))
        return float(np.mean(np.concatenate(list(scores))))

    def save_figures(self):
        """Write each montage as a JPEG."""
        for name, rows in self.tiles.items():
            tops = np.cumsum([0] + [row[0].height + 4 for row in rows])
            montage = PIL.Image.new("RGB", (154 * len(rows[0]), int(tops[-1])), "white")
            for top, row in zip(tops, rows, strict=False):
                for column, tile in enumerate(row):
                    montage.paste(tile, (154 * column, int(top)))
            montage.save(DOCS / "pictures" / f"{name}.jpg", quality=85)


SCENES = {
    "Synthetic, all frames": ("synthetic", "noise"),
    "Scenario 1: part of the last frame lost": ("synthetic", "lost"),
    "Scenario 2: look-alikes": ("synthetic", "look-alike"),
    "Scenario 3: lost in two frames in a row": ("synthetic", "lost twice"),
    "Scenario 4: a bright disc in front": ("synthetic", "occluded"),
    "Hands": ("hands", "hands"),
    "Hands, three fingers lost": ("hands", "fingers lost"),
}
GROUP_SCENES = {
    "Handwriting, a band hidden": ("handwriting", "ink hidden"),
    "Handwriting, in noise": ("handwriting", "ink in noise"),
    "Cars": ("cars", "street"),
}
EVERY_FOURTH = range(1, 35, 4)


def build_thesis_table(runner):
    """Tabulate the four methods on the scenes of the thesis."""
    rows = [
        (name, *runner.score_generated(*scene, BY_METHOD.values(), montage="thesis")) for name, scene in SCENES.items()
    ]
    return format_table(["Dice", *BY_METHOD], rows)


def build_classes_table(runner):
    """Tabulate how often the class in the last frame is correct."""
    pair = BY_METHOD["static"], BY_METHOD["particle"]
    rows = [
        (name, *runner.score_generated(*SCENES[name], pair, range(1000, 1000 + TRIAL_COUNT), column=1))
        for name in ("Scenario 2: look-alikes", "Hands, three fingers lost")
    ]
    return format_table([f"Right class in the last frame, of {TRIAL_COUNT} trials", "static", "particle"], rows)


def build_paper_table(runner):
    """Tabulate the couplings on the scenes of the paper."""
    rows = [
        (name, *runner.score_generated(*scene, BY_COUPLING.values(), montage="paper"))
        for name, scene in GROUP_SCENES.items()
    ]
    return format_table(["Dice", *BY_COUPLING], [*rows, ("Brain", *runner.score_brain(BY_COUPLING.values()))])


def build_aircraft_table(runner):
    """Tabulate the four methods on the aircraft images."""
    return format_table(["Dice", *BY_METHOD], [("Aircraft", *runner.score_aircraft(BY_METHOD.values()))])


def build_digits_table(runner):
    """Tabulate the class probabilities of the digit images."""
    return format_table(
        ["Picture", "Classes that the sampler finds, with their shares"], iterate_digit_rows(runner.data_directory)
    )


def build_spines_table(runner):
    """Tabulate Dice on rendered spines, beside the values in the thesis."""
    scores = [runner.score_spines("phantom", settings) for settings in ({"method": "static"}, {"given_last": True}, {})]
    header = ["Dice", "static", "temporal, given the true last outline", "particle"]
    return format_table(
        header, [("Here, on rendered series", *scores), ("The thesis, on its own", 0.672, 0.736, 0.763)]
    )


def build_methods_table(runner):
    """Tabulate the four methods on rendered and real spines."""
    rows = [
        (name, *(runner.score_spines(subdirectory, settings) for subdirectory in ("phantom", "slice")))
        for name, settings in BY_METHOD.items()
    ]
    return format_table(["", "Rendered, Dice", "Slices, on target"], rows)


def build_options_table(runner):
    """Tabulate the effect of each tracking setting."""
    other_columns = (
        runner.score_generated("synthetic", "lost", OPTIONS.values(), EVERY_FOURTH),
        runner.score_aircraft(OPTIONS.values()),
    )
    rows = [
        (name, runner.score_spines("phantom", settings), *other_scores)
        for (name, settings), *other_scores in zip(OPTIONS.items(), *other_columns, strict=True)
    ]
    return format_table(["", "Rendered, Dice", "Scenario 1, Dice", "Aircraft, Dice"], rows)


def build_simpler_table(runner):
    """Tabulate the ablations of the method."""
    other_columns = [
        runner.score_generated("synthetic", scene, ABLATIONS.values(), EVERY_FOURTH) for scene in ("lost", "look-alike")
    ]
    rows = [
        (name, runner.score_spines("phantom", settings), *other_scores)
        for (name, settings), *other_scores in zip(ABLATIONS.items(), *other_columns, strict=True)
    ]
    return format_table(["", "Rendered, Dice", "Scenario 1, Dice", "Scenario 2, Dice"], rows)


def build_training_table(runner):
    """Tabulate the effect of each training setting."""
    rows = []
    for name, settings in TRAINING.items():
        is_timed = "time" in name  # applies only to sequences of other objects
        rows.append([name, "" if is_timed else runner.score_spines("phantom", {}, settings)])
        rows[-1] += runner.score_generated("synthetic", "noise", [{}], EVERY_FOURTH, training=settings)
        rows[-1] += ["", ""] if is_timed else runner.score_aircraft([{}], settings) + runner.score_brain([{}], settings)
    return format_table(["", "Rendered, Dice", "Synthetic", "Aircraft", "Brain"], rows)


def build_particles_table(runner):
    """Tabulate Dice by number of particles."""
    counts = [2, 4, 16, 64, 256]
    rows = [
        ("Rendered", *(runner.score_spines("phantom", {"particles": count}) for count in counts)),
        (
            "Synthetic",
            *runner.score_generated("synthetic", "noise", [{"particles": count} for count in counts], EVERY_FOURTH),
        ),
    ]
    return format_table(["Dice, by particles", *counts], rows)


TABLES = {
    "thesis": build_thesis_table,
    "classes": build_classes_table,
    "paper": build_paper_table,
    "aircraft": build_aircraft_table,
    "digits": build_digits_table,
    "spines": build_spines_table,
    "methods": build_methods_table,
    "simpler": build_simpler_table,
    "options": build_options_table,
    "training": build_training_table,
    "particles": build_particles_table,
}


def main():
    """Regenerate the selected tables in docs/experiments.md."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with phantom, slice, masks, static and brain")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES, help="the tables to regenerate")
    page = DOCS / "experiments.md"
    arguments = parser.parse_args()
    with ProcessPoolExecutor(initializer=prepare_worker) as pool:
        runner = ExperimentRunner(pool, arguments.data)
        for name in arguments.only:
            text = TABLES[name](runner)
            print(text, end="\n\n", flush=True)
            start, end = f"<!-- {name} -->\n", "<!-- end -->"
            before, after = page.read_text().split(start)
            page.write_text(f"{before}{start}{text}\n{after[after.index(end) :]}")
            runner.save_figures()


if __name__ == "__main__":
    main()
