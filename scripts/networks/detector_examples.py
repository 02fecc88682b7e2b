"""Simulated fields for the network to learn from, labelled as an expert would mark them.

Every range is wider than any one laboratory's, so that real images are one more case.
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy import ndimage

from spinetrace.core.detection.network import (
    ANY_HEAD_CHANNEL,
    HEAD_CHANNEL,
    OUTPUT_STRIDE,
    SHAFT_CHANNEL,
    SPINE_FRACTION_CHANNEL,
)
from spinetrace.core.detection.normalization import INPUT_PITCH_UM, NormalizedImage
from spinetrace.datasets.microscope import Optics, generate_smooth_noise
from spinetrace.datasets.tissue import (
    BALL_SPACING_UM,
    CONCENTRATION,
    NO_BALLS,
    RADIUS,
    SpineSet,
    add_varicosities,
    generate_axon,
    generate_debris,
    generate_neurite,
    sample_log_uniform,
)

FIELD_SIDE_UM = 20.0
CELL_SIZE_UM = INPUT_PITCH_UM * OUTPUT_STRIDE
HEAD_SIGMA_UM, LINE_SIGMA_UM, DEPTH_SIGMA_UM = 0.22, 0.22, 0.85  # standard deviations of the targets
PLATEAU_GAIN = 1.4  # a head's Gaussian is scaled by this and clipped, so that position errors do not lower its logit
DISTRACTOR_WEIGHT = 2.0  # added at swellings that are not spines, which are the commonest false heads


@dataclass
class Example:
    """One labelled field: the network's input, and the targets and loss weights of its four outputs."""

    normalized_image: NormalizedImage
    targets: np.ndarray
    """Level, y, x and output."""
    weights: np.ndarray
    positions: np.ndarray
    """Level, y and x in µm, on which training windows are centred."""


def render_field(seed):
    """Return an `Example` of random tissue under random optics, determined by `seed`."""
    rng = np.random.default_rng(seed)
    image_type = rng.choice(["stack", "plane", "projection"], p=[0.54, 0.23, 0.23])
    z_step = rng.choice([0.5, 0.75, 1, 1, 1, 1, 1.5, 2]) if image_type == "stack" else 1.0
    depth = {"stack": rng.uniform(5, 8), "plane": 0, "projection": rng.uniform(2, 6)}[image_type]
    depths = np.arange(0, depth + 0.01, z_step)
    blur = sample_log_uniform(rng, 0.12, 0.38 if image_type == "stack" else 0.6)
    anisotropy = np.exp(rng.normal(0, 0.12 if rng.random() < 0.85 else 0.35))
    optics = Optics(
        pixel_size=0.1 if rng.random() < 0.55 else min(sample_log_uniform(rng, 0.1, 0.3), rng.uniform(0.1, 0.3)),
        blur=(blur * anisotropy, blur / anisotropy),
        axial_blur=np.clip(blur * rng.uniform(3, 5.5), 0.5, 1.8),
        halo_fraction=rng.uniform(0, 0.75) ** 1.5,
        halo_blur=sample_log_uniform(rng, 0.45, 1.8),
        halo_axial_factor=rng.uniform(1.5, 3.5),
    )
    shape = (round(FIELD_SIDE_UM / optics.pixel_size),) * 2
    shafts, spines, clutter, swellings = generate_tissue(rng, depths[-1], image_type)
    z_jitter_sigma = rng.uniform(0, 0.7) if image_type == "stack" and rng.random() < 0.3 else 0
    actual_depths = rng.normal(depths, z_jitter_sigma)
    shaft_and_clutter = optics.render_stack(np.vstack([*shafts, clutter]), actual_depths, shape)
    balls = np.vstack([*shafts, clutter, *(group.build_balls().reshape(-1, 5) for group in spines)])
    intensity = optics.render_stack(balls, actual_depths, shape)
    line = shafts[0][((shafts[0][:, 1:3] > 0) & (shafts[0][:, 1:3] < FIELD_SIDE_UM)).all(1)]
    peak = max(
        np.percentile(_sample_linear(shaft_and_clutter.max(0)[None], line[:, :3] / optics.pixel_size * [0, 1, 1]), 90),
        0.02,
    )
    spine_intensity, intensity = (intensity - shaft_and_clutter) / peak, intensity / peak
    if image_type == "projection" and rng.random() < 0.5:
        spine_intensity, intensity = spine_intensity.mean(0, keepdims=True), intensity.mean(0, keepdims=True)
        spine_intensity, intensity = (
            image / max(intensity.max(), 1e-3) ** 0.7 for image in (spine_intensity, intensity)
        )
    photons = sample_log_uniform(rng, 5, 300) if image_type == "stack" else sample_log_uniform(rng, 12, 5000)
    photons *= (optics.pixel_size / INPUT_PITCH_UM) * min(z_step, 1)
    frame, noise, scanned = _simulate_acquisition(rng, intensity, photons, optics.pixel_size, image_type)
    if image_type != "stack":
        spine_intensity, intensity = (
            intensity.max(0, keepdims=True) - (intensity - spine_intensity).max(0, keepdims=True),
            intensity.max(0, keepdims=True),
        )
        shaft_and_clutter = shaft_and_clutter.max(0, keepdims=True)
    normalized_image = NormalizedImage(frame, (optics.pixel_size,) * 2, z_step)

    def sample_image(image, positions):
        """Interpolate `image` at `positions`, which are z, y and x in µm."""
        slices = np.clip(positions[:, 0] / z_step, 0, len(image) - 1)
        return _sample_linear(image, np.column_stack([slices, positions[:, 1:3] / optics.pixel_size]))

    def compute_defocus(positions):
        """Return each position's distance beyond the stack, in axial σ."""
        return np.abs(positions[:, 0] - np.clip(positions[:, 0], 0, depths[-1])) / optics.axial_blur

    def convert_to_levels(positions):
        """Convert z from µm to levels, and measure y and x from the image's corner."""
        levels = np.interp(positions[:, 0] / z_step, normalized_image.level_slices, np.arange(len(normalized_image)))
        return np.column_stack([levels, positions[:, 1:3] + optics.pixel_size / 2])

    heads = np.vstack([group.head_centres for group in spines])
    radii = np.concatenate([group.head_radii for group in spines])
    protrusions = np.concatenate(
        [group.compute_protrusions(shaft) for group, shaft in zip(spines, shafts, strict=True)]
    )
    head_intensity, in_view = sample_image(spine_intensity, heads), sample_image(scanned[None], heads) > 0.5
    spine_fraction = head_intensity / np.maximum(sample_image(intensity, heads), 1e-6)
    signal_to_noise = (
        head_intensity
        / (sample_image(noise, heads) + 1e-9)
        * 3.5
        * np.hypot(blur, radii / 2)
        / optics.pixel_size
        / min(z_step, 1) ** 0.5
    )
    attachment_balls = np.vstack([group.shaft_balls for group in spines])
    parent_intensity = sample_image(intensity, attachment_balls)
    visibility = (
        in_view
        * _compute_ramp(signal_to_noise, 0.7, 2)
        * _compute_ramp(compute_defocus(heads), 2.6, 1.6)
        * _compute_ramp(spine_fraction, 0.08, 0.22)
    )
    visibility *= _compute_ramp(head_intensity, 0.004, 0.012)
    prominence = (
        _compute_ramp(protrusions + radii, 0.2, 0.48)
        * _compute_ramp(protrusions, -0.15, 0.1)
        * _compute_ramp(spine_fraction, 0.15, 0.45)
    )
    # A spot is a spine only if there is a visible dendrite beside it.
    prominence *= _compute_ramp(sample_image(shaft_and_clutter / peak, attachment_balls), 0.02, 0.06)
    if image_type == "stack":  # a head over the shaft is marked if it is distinct in its own slice
        prominence = np.maximum(prominence, 0.9 * _compute_ramp(spine_fraction, 0.4, 0.7))
        mark_probability = (
            visibility * prominence * _compute_ramp(head_intensity / np.maximum(parent_intensity, 0.3), 0.01, 0.04)
        )
    else:  # without depth, annotators skip faint spines, and may mark a bright spot on the shaft
        prominence = np.maximum(prominence, 0.6 * _compute_ramp(spine_fraction, 0.3, 0.55))
        mark_probability = (
            visibility
            * prominence
            * _compute_ramp(np.sqrt(head_intensity.clip(0) / np.maximum(parent_intensity, 0.4)), 0.13, 0.45)
        )
        mark_probability *= _compute_ramp(signal_to_noise, 1.5, 5)

    cells = (len(normalized_image), *(side // OUTPUT_STRIDE for side in normalized_image.shape))
    targets, weights = np.zeros((*cells, 4), np.float32), np.ones((*cells, 4), np.float32)
    sigma_um = max(HEAD_SIGMA_UM, 0.8 * blur)
    resolved_indices = _select_resolved_heads(
        heads, radii, head_intensity * visibility * (0.2 + mark_probability), image_type == "stack", blur
    )
    for output, probabilities in (HEAD_CHANNEL, mark_probability), (ANY_HEAD_CHANNEL, visibility):
        targets[..., output] = render_heatmap(
            cells, convert_to_levels(heads[resolved_indices]), sigma_um, probabilities[resolved_indices], PLATEAU_GAIN
        )
    lines = np.vstack(shafts)
    is_visible = (sample_image(scanned[None], lines) > 0.5) & (compute_defocus(lines) < 3)
    is_sharp = is_visible & (compute_defocus(lines) < 1.8) & (sample_image(intensity, lines) > 0.04)
    targets[..., SHAFT_CHANNEL] = render_heatmap(cells, convert_to_levels(lines[is_sharp]), LINE_SIGMA_UM)
    weights[..., SHAFT_CHANNEL] = (
        render_heatmap(cells, convert_to_levels(lines[is_visible & ~is_sharp][::3]), 0.4) < 0.2
    ) | (targets[..., SHAFT_CHANNEL] > 0.2)
    spine_fractions = (spine_intensity / (intensity + 0.03) * scanned).clip(0, 1)[
        np.round(normalized_image.level_slices).astype(int).clip(0, len(spine_intensity) - 1)
    ]
    targets[..., SPINE_FRACTION_CHANNEL] = [
        cv2.resize(plane, cells[:0:-1], interpolation=cv2.INTER_AREA) for plane in spine_fractions
    ]
    swellings = swellings[(compute_defocus(swellings) < 1.5) & (sample_image(intensity * scanned, swellings) > 0.02)]
    distractor_weights = 1 + DISTRACTOR_WEIGHT * render_heatmap(cells, convert_to_levels(swellings), sigma_um) * (
        targets[..., ANY_HEAD_CHANNEL] < 0.1
    )
    weights[..., HEAD_CHANNEL] = weights[..., ANY_HEAD_CHANNEL] = distractor_weights
    positions = [
        heads[mark_probability > 0.3],
        lines[is_sharp][::15, :3],
        swellings[:, :3],
        [[0, FIELD_SIDE_UM / 2, FIELD_SIDE_UM / 2]],
    ]
    positions = convert_to_levels(np.vstack(positions))
    positions = positions[((positions[:, 1:] > 0) & (positions[:, 1:] < FIELD_SIDE_UM)).all(1)]
    return Example(normalized_image, targets.astype(np.float16), weights.astype(np.float16), positions)


def render_heatmap(shape, positions, sigma_um, heights=1.0, plateau=1.0):
    """Return the maximum of Gaussians about `positions`, which are a level, and y and x in µm from the corner."""
    result, heights = np.zeros(shape, np.float32), np.full(len(positions), heights, np.float32)
    radius = int(3 * sigma_um / CELL_SIZE_UM) + 1
    centres = positions[:, 1:] / CELL_SIZE_UM - 0.5
    cell_indices = np.round(centres).astype(int)[:, :, None] + np.arange(-radius, radius + 1)
    inside = (cell_indices >= 0) & (cell_indices < np.array(shape[1:])[:, None])
    profile = inside * np.exp(-0.5 * ((cell_indices - centres[:, :, None]) * CELL_SIZE_UM / sigma_um) ** 2)
    flat = cell_indices[:, 0, :, None].clip(0, shape[1] - 1) * shape[2] + cell_indices[:, 1, None, :].clip(
        0, shape[2] - 1
    )
    spots = (profile[:, 0, :, None] * profile[:, 1, None, :]).astype(np.float32)
    for level, plane in enumerate(result):
        axial_weights = np.exp(-0.5 * ((level - positions[:, 0]) / DEPTH_SIGMA_UM) ** 2).astype(np.float32)
        is_in_range = axial_weights > 0.01
        values = (
            np.minimum(plateau * spots[is_in_range] * axial_weights[is_in_range, None, None], 1)
            * heights[is_in_range, None, None]
        )
        np.maximum.at(plane.ravel(), flat[is_in_range].ravel(), values.ravel())
    return result


def _sample_linear(image, positions):
    return ndimage.map_coordinates(image.astype(np.float32, copy=False), positions.T, order=1)


def _compute_ramp(values, zero_at, one_at):
    """Return a linear ramp that is 0 at `zero_at` and 1 at `one_at`, clipped to that range."""
    return np.clip((values - zero_at) / (one_at - zero_at), 0, 1)


def _select_resolved_heads(heads, radii, scores, is_stack, blur):
    """Return the indices of the heads to label, by non-maximum suppression at the optical resolution."""
    positions, selected = heads * [is_stack / 3, 1, 1], []
    for index in np.argsort(-scores)[: np.count_nonzero(scores > 0)]:
        min_distances = np.maximum(max(0.5, 2 * blur), 0.85 * (radii[selected] + radii[index]))
        if (np.linalg.norm(positions[selected] - positions[index], axis=1) > min_distances).all():
            selected.append(index)
    return selected


def generate_tissue(rng, depth, image_type):
    """Return the shafts, the spines of each, all other structures, and the swellings that are not spines."""
    box = np.array([depth + 4, FIELD_SIDE_UM, FIELD_SIDE_UM])
    size, dye_concentration = (
        sample_log_uniform(rng, *((0.75, 1.6) if image_type == "stack" else (0.8, 2.0))),
        sample_log_uniform(rng, 0.45, 2.6),
    )
    density, flatness = sample_log_uniform(rng, 0.25, 2.0), rng.choice([0, 0, 0.5, 0.9])
    shaft_roughness, tortuosity_sigma = rng.uniform(0.01, 0.16), rng.uniform(0.08, 0.5)
    lobe_factor, neck_radius_factor, neck_length_factor = (
        rng.uniform(0.2, 1.6),
        sample_log_uniform(rng, 0.55, 2.0),
        sample_log_uniform(rng, 0.85, 2.6),
    )
    shafts, spines, clutter, swellings = [], [], [NO_BALLS], [NO_BALLS]
    for index in range(rng.choice([1, 2, 3, 4], p=[0.25, 0.35, 0.25, 0.15])):
        waypoint = np.array([depth / 2 + rng.normal(0, 0.3 + depth / 8), *rng.uniform(5, FIELD_SIDE_UM - 5, 2)])
        bearing, extents_um = rng.uniform(0, 2 * np.pi), (22, 22 if rng.random() < 0.85 else rng.uniform(2, 8))
        radius, shaft_concentration = np.clip(np.exp(rng.normal(-0.88, 0.33)), 0.2, 1.1), 1.0
        if index and rng.random() < 0.4:  # a branch
            fork = shafts[0][rng.integers(170, min(270, len(shafts[0])))]
            waypoint, extents_um, radius = (
                fork[:3],
                (0, rng.uniform(6, 22)),
                max(fork[RADIUS] * rng.uniform(0.45, 1), 0.18),
            )
        elif index:
            waypoint, shaft_concentration = rng.uniform(0, box) - [2, 0, 0], sample_log_uniform(rng, 0.12, 1.8)
        slope = rng.normal(0, 0.18 if index else 0.07 if image_type == "plane" else 0.12)
        shaft = generate_neurite(
            rng,
            waypoint,
            bearing,
            extents_um,
            radius,
            concentration=shaft_concentration,
            tortuosity=tortuosity_sigma,
            slope=slope,
            roughness=shaft_roughness,
        )
        if rng.random() < 0.35:
            shaft, varicosities = add_varicosities(rng, shaft, rng.uniform(4, 15), radius * rng.uniform(1.15, 1.7))
            swellings.append(varicosities)
        count = rng.poisson(len(shaft) * BALL_SPACING_UM * density * (1 - 0.45 * flatness) * (rng.random() > 0.06))
        shafts.append(shaft)
        spine_set = SpineSet.from_rng(rng, shaft, count, size=size, concentration=dye_concentration, flatness=flatness)
        neck_radii, neck_lengths = (
            np.minimum(spine_set.neck_radii * neck_radius_factor, 0.9 * spine_set.head_radii),
            np.minimum(spine_set.neck_lengths * neck_length_factor, 3.1),
        )
        spines.append(
            replace(
                spine_set,
                lobe_offsets=spine_set.lobe_offsets * lobe_factor,
                neck_radii=neck_radii,
                neck_lengths=np.where(neck_lengths > 0, neck_lengths, spine_set.neck_lengths),
            )
        )
    for _ in range(rng.choice([0, 1, 2, 3, 6])):
        fibre, boutons = generate_axon(rng, box)
        clutter.append(fibre - [2, 0, 0, 0, 0])
        swellings.append(boutons - [2, 0, 0, 0, 0])
    for _ in range(
        rng.choice([0, 1, 2, 4] if image_type == "stack" else [0, 0, 0, 1])
    ):  # boutons that touch a dendrite
        shaft = shafts[rng.integers(len(shafts))]
        waypoint = shaft[int(rng.uniform(0.3, 0.7) * len(shaft)), :3] + rng.normal(0, [1.3, 1, 1])
        axon_options = {
            "tortuosity": rng.uniform(0.03, 0.4),
            "slope": rng.normal(0, 0.15),
            "concentration": sample_log_uniform(rng, 0.3, 1.4),
        }
        fibre = generate_neurite(
            rng, waypoint, rng.uniform(0, 2 * np.pi), (16, 16), sample_log_uniform(rng, 0.06, 0.17), **axon_options
        )
        fibre, boutons = add_varicosities(rng, fibre, rng.uniform(1.8, 5), rng.uniform(0.22, 0.45))
        clutter.append(fibre)
        swellings.append(boutons)
    if rng.random() < 0.45:  # the faint neuropil of other cells
        faint = [
            generate_debris(rng, box, rng.integers(20, 250)),
            *(generate_axon(rng, box)[0] for _ in range(rng.integers(0, 5))),
        ]
        clutter.append(np.vstack(faint) * [1, 1, 1, 1, sample_log_uniform(rng, 0.04, 0.35)] - [2, 0, 0, 0, 0])
    debris = generate_debris(rng, box, rng.choice([0, 0, 3, 8, 15, 30])) - [2, 0, 0, 0, 0]
    if rng.random() < 0.08:  # a soma, at the end of a dendrite or on its own
        centre = shafts[0][rng.choice([130, 150])][:3] if rng.random() < 0.5 else rng.uniform(0, box)
        clutter.append([[*centre, rng.uniform(2, 5), sample_log_uniform(rng, 0.4, 3)]])
    if rng.random() < 0.15:  # a smooth fibre with no spines
        extents_um, waypoint = (22, 22), rng.uniform(0, box)
        fibre = generate_neurite(
            rng, waypoint, rng.uniform(0, 7), extents_um, rng.uniform(0.2, 0.45), tortuosity=0.1, roughness=0.02
        )
        fibre[:, CONCENTRATION] = sample_log_uniform(rng, 0.08, 0.35)
        clutter.append(fibre)
    return shafts, spines, np.vstack([*clutter, debris]), np.vstack([*swellings, debris])


def _simulate_acquisition(rng, intensity, photons, pixel_size_um, image_type):
    """Return the frame as it would be saved, the noise σ of its pixels, and which of them were scanned."""
    shape = intensity.shape
    if rng.random() < 0.2:  # a motion artefact
        shift = rng.normal(0, 0.35 / pixel_size_um, 2).round().astype(int)
        intensity = intensity + rng.uniform(0.1, 0.4) * (np.roll(intensity, shift, (1, 2)) - intensity)
    background = sample_log_uniform(rng, 0.003, 0.25) * np.exp(
        rng.uniform(0, 0.5) * generate_smooth_noise(rng, shape, rng.uniform(2, 8) / pixel_size_um)
    )
    background *= np.exp(
        rng.uniform(0, 0.4) ** 2 * generate_smooth_noise(rng, shape, rng.uniform(0.6, 1.5) / pixel_size_um)
    )
    if rng.random() < 0.45:  # other dendrites, far from the focus
        defocused = cv2.GaussianBlur(
            np.rot90(intensity.max(0)).clip(0, 2), (0, 0), sample_log_uniform(rng, 0.6, 1.6) / pixel_size_um
        )
        background = background + sample_log_uniform(rng, 0.05, 0.6) * np.roll(defocused, rng.integers(shape[1]), 0)
    intensity = (intensity + background) * np.exp(
        rng.uniform(0, 0.35) * generate_smooth_noise(rng, shape, 12 / pixel_size_um)
    )
    if len(intensity) > 1 and rng.random() < 0.4:  # the animal moves between slices
        shifts = rng.normal(0, rng.uniform(0.03, 0.13) / pixel_size_um, (len(intensity), 2)).round().astype(int)
        intensity = np.stack([np.roll(plane, shift, (0, 1)) for plane, shift in zip(intensity, shifts, strict=True)])
    if rng.random() < 0.25:  # heartbeat motion between lines
        line_offsets = ndimage.gaussian_filter1d(rng.normal(size=shape[:2]), 3) * rng.uniform(0.1, 0.4) / pixel_size_um
        intensity = np.take_along_axis(
            intensity, (np.arange(shape[2]) + line_offsets.round().astype(int)[..., None]) % shape[2], 2
        )
    if rng.random() < 0.15:  # phase error of a bidirectional scan
        intensity[:, ::2] = np.roll(intensity[:, ::2], rng.choice([1, 2]), 2)
    read_noise = sample_log_uniform(rng, 0.1, 2.0)
    noise = np.sqrt(intensity * photons + read_noise**2) / photons
    noise_sample = rng.standard_normal(shape, np.float32)
    skew = np.minimum(0.17 / np.sqrt(intensity * photons), 0.5) * intensity * photons / (noise * photons) ** 2
    noise_sample = (noise_sample + skew * (noise_sample**2 - 1)) * noise
    if rng.random() < 0.4:  # a slow amplifier, interpolation or a filter
        widths = rng.uniform(0.3, 1.2), rng.choice([0.01, rng.uniform(0.3, 1.2)])
        noise_sample = np.stack(
            [cv2.GaussianBlur(plane, (0, 0), widths[0], sigmaY=widths[1]) for plane in noise_sample]
        )
    frame = (intensity + noise_sample).astype(np.float32)
    if image_type != "stack":
        frame, noise = frame.max(0, keepdims=True), noise.max(0, keepdims=True)
    if rng.random() < 0.3:  # the black level is set too high
        frame = np.maximum(frame - np.percentile(frame[:, ::4, ::4], rng.uniform(5, 65)), 0)
    saturation_level = sample_log_uniform(rng, 0.2, 1.2) if rng.random() < 0.2 else max(frame.max(), 1e-3)
    frame = np.minimum(frame / saturation_level, 1)
    if image_type != "stack" and rng.random() < 0.15:
        frame = np.maximum(frame, 0) ** rng.uniform(0.55, 1.3)
    scanned = np.ones(shape[1:], np.float32)
    if rng.random() < 0.35:  # the blank borders of a registered file, or a small field
        top, left, bottom, right = (rng.uniform(0, 7, 4) * (rng.random(4) < 0.7) / pixel_size_um).astype(int)
        scanned[:] = 0
        scanned[top : shape[1] - bottom, left : shape[2] - right] = 1
    if rng.random() < 0.06:  # lines that the scanner dropped
        for start in rng.integers(0, shape[1], 3):
            scanned[start : start + rng.integers(1, 6)] = 0
    if rng.random() < 0.5:
        frame = frame * cv2.GaussianBlur(scanned, (0, 0), rng.choice([0.1, rng.uniform(1, 6)]))
    else:
        frame = np.where(scanned > 0, frame, np.nan)
    if image_type != "stack" and rng.random() < 0.45:
        frame = _apply_jpeg_compression(rng, np.nan_to_num(frame[0]))[None]
    return frame, noise, scanned


def _apply_jpeg_compression(rng, plane):
    """Return `plane` after 8-bit quantization and JPEG compression."""
    zoom = rng.uniform(1, 1.6)
    grey = cv2.resize(plane * sample_log_uniform(rng, 50, 255), None, fx=zoom, fy=zoom).clip(0, 255).astype(np.uint8)
    _, encoded = cv2.imencode(".jpg", grey, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(55, 95))])
    grey = cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE).astype(np.float32)
    return cv2.resize(grey, plane.shape[::-1], interpolation=cv2.INTER_AREA)
