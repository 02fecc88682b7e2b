"""Training examples for the outline network: real crops, and rendered scenes of flat and of solid spines."""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from detector_examples import generate_tissue
from scipy import ndimage

from spinetrace.core.networks.outline_inputs import CLASS_NAMES
from spinetrace.datasets.microscope import Optics, generate_smooth_noise
from spinetrace.datasets.spine_shapes import SpineShape
from spinetrace.datasets.tissue import RADIUS, add_varicosities, generate_axon, generate_neurite, sample_log_uniform

PITCH_UM, SIDE = 0.07, 160
"""Of a stored example, which is centred on its head. Augmentation resamples it to the network's grid."""
MAX_NEIGHBOUR_COUNT = 6
REFERENCE_BLUR_UM = 0.14
"""σ at which a drawn outline is the true shape. People draw wider under more blur, and the labels follow them."""
NOT_FILOPODIUM = np.array([name != "filopodium" for name in CLASS_NAMES])


class Example(NamedTuple):
    """One stored window, centred on a head, with its labels."""

    image: np.ndarray
    """(SIDE, SIDE) float16, free of noise if rendered."""
    layers: np.ndarray
    """(6, SIDE, SIDE) uint8: the valid pixels, then the mask in each of `CONVENTIONS`."""
    neighbours_um: np.ndarray
    """(MAX_NEIGHBOUR_COUNT, 2): other heads, from this one."""
    classes: np.ndarray
    """Boolean: the classes that the spine may have. None is set if there is no spine at the centre."""


def build_example(image, mask, valid, head_px, other_heads_px, pixel_size, classes):
    """Resample an image and its labels about `head_px` to an `Example`. `pixel_size` is in µm."""
    zoom = PITCH_UM / pixel_size
    corner = head_px - zoom * (SIDE - 1) / 2
    matrix = np.array([[zoom, 0, corner[1]], [0, zoom, corner[0]]])

    def resample(plane):
        plane = plane.astype(np.float32)
        if zoom > 1.5:
            plane = cv2.GaussianBlur(plane, (0, 0), 0.25 * zoom)
        return cv2.warpAffine(plane, matrix, (SIDE, SIDE), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)

    layers = [resample(valid), *map(resample, derive_conventions(mask, image, head_px, pixel_size))]
    offsets = (np.reshape(other_heads_px, (-1, 2)) - head_px) * pixel_size
    offsets = np.vstack([offsets[np.argsort(np.hypot(*offsets.T))], np.full((MAX_NEIGHBOUR_COUNT, 2), 99)])
    window = resample(image)
    return Example(
        (window / (window.max() + 1e-9)).astype(np.float16),
        np.uint8(np.round(255 * np.array(layers))),
        offsets[:MAX_NEIGHBOUR_COUNT].astype(np.float32),
        classes,
    )


def derive_conventions(mask, image, head_px, pixel_size):
    """Return the mask in each of `CONVENTIONS`."""
    if not mask.any():
        return [mask] * 5
    distance = compute_distance(mask) * pixel_size
    head_distance = np.hypot(*(np.indices(mask.shape, np.float32) - head_px[:, None, None])) * pixel_size
    radius = -distance[head_distance < 0.25].min()
    cores, _ = ndimage.label(distance <= -0.7 * radius)
    core = cores == cores.flat[np.where(head_distance < 0.25, distance, np.inf).argmin()]
    head = mask & (compute_distance(core) * pixel_size <= 0.7 * radius)
    background, peak = np.percentile(image[image > 0][::7], 10), image[head_distance < 0.15].mean()
    half_maximum = (distance < 0.15) & (image > (peak + background) / 2)
    return [mask, distance < -0.08, distance < 0.1, head, half_maximum]


def compute_distance(mask):
    """Return the signed distance in pixels, negative inside."""
    inside, outside = (cv2.distanceTransform(np.uint8(region), cv2.DIST_L2, 0) for region in (mask, ~mask))
    return np.where(mask, 0.5 - inside, outside - 0.5)


def convert_crop(crop):
    """Return an `Example` from a real crop. Its neighbours have no labels, so local maxima represent them."""
    smooth = cv2.GaussianBlur(crop.image, (0, 0), 0.08 / crop.pixel_size)
    is_peak = smooth == ndimage.maximum_filter(smooth, round(0.5 / crop.pixel_size))
    is_peak &= (compute_distance(crop.mask) * crop.pixel_size > 0.15) & (smooth > np.median(smooth) + 8)
    regions, region_count = ndimage.label(is_peak)
    peaks = ndimage.center_of_mass(is_peak, regions, range(1, region_count + 1))
    classes = np.array(CLASS_NAMES) == crop.class_name
    return build_example(crop.image, crop.mask, crop.valid, crop.head_px, peaks, crop.pixel_size, classes)


def select_examples(rng, images, spines, pixel_size, count):
    """`spines` holds a head, mask and classes each. `images` gives the image for an index into it."""
    heads = np.array([head for head, _, _ in spines]).reshape(-1, 2)
    exists = np.array([classes.any() for _, _, classes in spines], bool)
    examples = []
    for index in rng.permutation(len(spines))[:count]:
        head, mask, classes = spines[index]
        image, other_heads = images(index), heads[exists & (np.arange(len(heads)) != index)]
        examples.append(build_example(image, mask, np.ones_like(mask), head, other_heads, pixel_size, classes))
    return examples


def render_flat_scene(seed, crops):
    """Spines in one plane, with generated outlines or those of `crops`, as bodies of revolution."""
    rng, side_um, pixel_size_um = np.random.default_rng(seed), 12.0, 0.05
    shape = (round(side_um / pixel_size_um),) * 2
    radius = np.clip(np.exp(rng.normal(-0.85, 0.3)), 0.22, 0.95)
    centre = np.array([0, side_um / 2, side_um / 2])
    shaft = generate_neurite(rng, centre, rng.uniform(0, 7), (9, 9), radius, tortuosity=rng.uniform(0.05, 0.35))
    if rng.random() < 0.2:
        shaft = add_varicosities(rng, shaft, 6, 1.35 * radius)[0]
    thickness = draw_thickness(shaft, shape, pixel_size_um)
    outside, blur = thickness == 0, sample_log_uniform(rng, 0.1, 0.24)
    widening = 0.5 * (np.sqrt(0.44**2 + 4 * max(blur**2 - REFERENCE_BLUR_UM**2, 0)) - 0.44)
    occupied, spines, dye_concentration = np.zeros(shape, bool), [], sample_log_uniform(rng, 0.5, 1.3)
    points = (np.indices(shape, np.float32) * pixel_size_um).astype(np.float32)
    for _ in range(rng.integers(6, 26)):
        index = rng.integers(50, len(shaft) - 50)
        tangent = shaft[index + 1, 1:3] - shaft[index - 1, 1:3]
        angle = np.arctan2(*tangent) + rng.choice([-1, 1]) * np.pi / 2
        base = shaft[index, 1:3] + (shaft[index, RADIUS] - 0.1) * np.array([np.sin(angle), np.cos(angle)])
        angle += rng.normal(0, 0.3)
        contains_points, length, class_name = choose_shape(rng, crops)
        outward = np.array([np.sin(angle), np.cos(angle)])
        head = base + length * outward
        if head.min() < 0.7 or head.max() > side_um - 0.7:
            continue
        low, high = np.minimum(head, base) - 1.2, np.maximum(head, base) + 1.2
        box = tuple(
            slice(max(int(first / pixel_size_um), 0), int(last / pixel_size_um))
            for first, last in zip(low, high, strict=True)
        )
        y, x = points[:, *box] - head[:, None, None]
        mask = np.zeros(shape, bool)
        mask[box] = contains_points(-y * outward[0] - x * outward[1], x * outward[0] - y * outward[1])
        head_index = tuple(np.round(head / pixel_size_um).astype(int))
        if (mask & outside & occupied).sum() > 0.06 * mask.sum() or not (mask & outside & ~occupied)[head_index]:
            continue
        if rng.random() < 0.12:  # a spine that was lost
            spines.append((head / pixel_size_um, np.zeros(shape, bool), np.zeros(len(CLASS_NAMES), bool)))
            occupied[head_index[0] - 7 : head_index[0] + 8, head_index[1] - 7 : head_index[1] + 8] = True
            continue
        distance = compute_distance(mask) * pixel_size_um
        depth = np.maximum(-distance, 0)
        ball_radius = ndimage.maximum_filter(depth[box], rng.integers(8, 14))
        body = 2 * np.sqrt(depth[box] * (2 * ball_radius - depth[box])) * outside[box]
        body *= (ball_radius / ball_radius.max()) ** rng.choice([0, 0, 0.5, 1.2])  # a neck that is thinner than drawn
        if rng.random() < 0.12:  # evenly bright
            body = rng.uniform(0.3, 1) * body.max() * (body > 0)
        thickness[box] = np.maximum(thickness[box], body * dye_concentration * np.exp(rng.normal(0, 0.3)))
        label = (distance < widening) & outside & ~occupied
        spines.append((head / pixel_size_um, label, np.array(CLASS_NAMES) == class_name))
        occupied |= mask & outside
    for _ in range(rng.choice([0, 0, 1, 2])):
        fibre = generate_axon(rng, np.array([1, side_um, side_um]))[0]
        thickness += sample_log_uniform(rng, 0.1, 0.8) * draw_thickness(fibre, shape, pixel_size_um)
    debris = np.column_stack([rng.uniform(0, side_um, (12, 3)), rng.uniform(0.15, 0.4, 12), np.ones(12)])
    thickness += sample_log_uniform(rng, 0.05, 0.6) * draw_thickness(debris[: rng.integers(12)], shape, pixel_size_um)
    image = cv2.GaussianBlur(thickness, (0, 0), blur / pixel_size_um)
    halo = cv2.GaussianBlur(thickness, (0, 0), sample_log_uniform(rng, 0.35, 1.0) / pixel_size_um)
    image += rng.choice([0, rng.uniform(0, 0.5)]) * (halo - image) + 0.01
    return select_examples(rng, lambda _: image, spines, pixel_size_um, 8)


def choose_shape(rng, crops):
    """Return a function of (along, across) in µm from the head, the distance to the base, and the class."""
    if not crops or rng.random() < 0.7:
        spine_shape = SpineShape.from_rng(rng, "filopodium" if rng.random() < 0.14 else None)
        if spine_shape.class_name == "thin" and rng.random() < 0.35:
            spine_shape = replace(spine_shape, neck_length=rng.uniform(2, 4.4))
        spine_shape = spine_shape.scale_volume(np.exp(rng.normal(0.05, 0.4)))
        if spine_shape.class_name == "thin":
            spine_shape = replace(spine_shape, head_radius=min(spine_shape.head_radius, 0.36))
        elif spine_shape.class_name == "mushroom" and spine_shape.head_radius > 0.42 and rng.random() < 0.4:
            spine_shape = replace(
                spine_shape, neck_length=rng.uniform(0.9, 1.7), neck_half_width=rng.uniform(0.085, 0.18)
            )
        return spine_shape.contains_points, spine_shape.length, spine_shape.class_name
    crop = crops[rng.integers(len(crops))]
    step = crop.pixel_size * np.exp(rng.normal(0, 0.15))
    offsets = np.argwhere(crop.mask) - crop.head_px
    # The crops were rotated so that each spine lies along an axis.
    directions = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])
    extents = (offsets @ directions.T).max(0)
    base_intensities = [
        crop.image[*(crop.head_px + (extent + 0.15 / crop.pixel_size) * direction).clip(0, 249).astype(int)] * extent
        for extent, direction in zip(extents, directions, strict=True)
    ]
    best = np.argmax(base_intensities)
    inward, sideways = directions[best], rng.choice([-1, 1]) * directions[best][::-1]

    def contains_points(along, across):
        coordinates = crop.head_px[:, None, None] + np.multiply.outer(inward, along / step)
        coordinates += np.multiply.outer(sideways, across / step)
        return ndimage.map_coordinates(np.uint8(crop.mask), coordinates, order=0) > 0

    return contains_points, extents[best] * step, crop.class_name


def draw_thickness(balls, shape, pixel_size_um):
    """Return the depth in µm of a union of balls that lie in one plane."""
    thickness = np.zeros(shape, np.float32)
    for _, y, x, radius, _ in balls:
        top, left = (max(int((centre - radius) / pixel_size_um), 0) for centre in (y, x))
        bottom, right = (min(int((centre + radius) / pixel_size_um) + 2, shape[0]) for centre in (y, x))
        if top < bottom and left < right:
            rows, columns = np.ogrid[top:bottom, left:right]
            chord = 2 * np.sqrt(
                np.maximum(radius**2 - (rows * pixel_size_um - y) ** 2 - (columns * pixel_size_um - x) ** 2, 0)
            )
            np.maximum(thickness[top:bottom, left:right], chord, out=thickness[top:bottom, left:right])
    return thickness


def draw_discs(balls, radii, shape, pixel_size_um):
    """Return the union of discs with `radii` in µm, centred on `balls`."""
    mask = np.zeros(shape, np.uint8)
    for (y, x), radius in zip(balls[:, 1:3] / pixel_size_um, radii / pixel_size_um, strict=True):
        cv2.circle(mask, (round(16 * x), round(16 * y)), max(round(16 * (radius - 0.35)), 1), 1, -1, shift=4)
    return mask > 0


def render_solid_scene(seed):
    """Spines all round their shafts, seen in one plane, in a maximum projection, or in a slab about each head."""
    rng, side_um, pixel_size_um = np.random.default_rng(seed), 20.0, 0.08
    image_type = rng.choice(["stack", "plane", "projection"], p=[0.5, 0.2, 0.3])
    depths = np.arange(0, {"stack": 6, "plane": 0, "projection": 4}[image_type] + 0.01)
    blur = sample_log_uniform(rng, 0.12, 0.32)
    optics = Optics(
        pixel_size=pixel_size_um,
        blur=(blur * np.exp(rng.normal(0, 0.08)), blur),
        axial_blur=np.clip(blur * rng.uniform(3, 5.5), 0.5, 1.6),
        halo_fraction=rng.uniform(0, 0.7) ** 1.5,
        halo_blur=sample_log_uniform(rng, 0.45, 1.5),
    )
    shape = (round(side_um / pixel_size_um),) * 2
    shafts, spine_groups, clutter, _ = generate_tissue(rng, depths[-1], "stack")
    spine_groups = [add_filopodia(rng, group) for group in spine_groups]
    exists = [rng.random(len(group)) > 0.12 for group in spine_groups]
    bodies = [
        group[is_present].build_balls().reshape(-1, 5) for group, is_present in zip(spine_groups, exists, strict=True)
    ]
    without_spines = optics.render_stack(np.vstack([*shafts, clutter]), depths, shape)
    stack = optics.render_stack(np.vstack([*shafts, clutter, *bodies]), depths, shape)
    background = (
        sample_log_uniform(rng, 0.003, 0.1)
        * np.exp(0.3 * generate_smooth_noise(rng, shape, 4 / pixel_size_um))
        * stack.max()
    )

    def project_stack(volume, depth):
        if image_type == "stack":
            weights = np.exp(-0.5 * (depths - depth) ** 2).astype(np.float32)
            return np.tensordot(weights / weights.sum(), volume, 1)
        return volume.max(0)

    spines, head_depths, extra_variance = [], [], 3 * (blur**2 - REFERENCE_BLUR_UM**2)
    for shaft, group, is_present in zip(shafts, spine_groups, exists, strict=True):
        on_shaft = draw_discs(shaft, np.hypot(0.92 * shaft[:, RADIUS], blur), shape, pixel_size_um)
        all_heads = np.vstack(
            [
                other_group[is_other_present].head_centres
                for other_group, is_other_present in zip(spine_groups, exists, strict=True)
            ]
        )
        for index, balls in enumerate(group.build_balls()):
            depth, head = group.head_centres[index, 0], group.head_centres[index, 1:] / pixel_size_um
            if head.min() < 10 or head.max() > shape[0] - 10 or abs(depth - np.clip(depth, 0, depths[-1])) > 1:
                continue
            row, column = head.round().astype(int)
            total, non_spine = (
                project_stack(volume[:, row, column, None], depth)[0] for volume in (stack, without_spines)
            )
            head_distances = np.sort(np.linalg.norm((all_heads - group.head_centres[index]) * [0.25, 1, 1], axis=1))
            if not is_present[index]:
                if (head_distances > 0.8).all() and not on_shaft[row, column]:
                    spines.append((head, np.zeros(shape, bool), np.zeros(len(CLASS_NAMES), bool)))
                    head_depths.append(depth)
                continue
            if total - non_spine < max(0.25 * total, 0.006 * stack.max()) or (head_distances < 0.45).sum() > 1:
                continue
            is_head = np.arange(len(balls)) >= len(balls) - 3
            radii = np.sqrt(balls[:, RADIUS] ** 2 + np.where(is_head, max(extra_variance, 0) + 0.01, (0.6 * blur) ** 2))
            mask = draw_discs(balls, radii, shape, pixel_size_um)
            core = draw_discs(balls[-2:-1], 0.85 * radii[-2:-1], shape, pixel_size_um)
            mask = (mask & ~on_shaft) | (core if (core & on_shaft).sum() > 0.4 * core.sum() else False)
            labels = ndimage.label(mask | draw_discs(balls[-2:-1], np.array([0.1]), shape, pixel_size_um))[0]
            mask = cv2.GaussianBlur(np.float32(labels == labels[row, column]), (0, 0), 0.9) > 0.45
            spines.append((head, mask, classify_solid_spine(group, index, on_shaft[row, column])))
            head_depths.append(depth)
    return select_examples(
        rng, lambda index: project_stack(stack, head_depths[index]) + background, spines, pixel_size_um, 16
    )


def add_filopodia(rng, spines):
    """Return `spines` with some changed to filopodia, which the simulator makes too rarely to be learned."""
    is_chosen = (rng.random(len(spines)) < 0.22) & (spines.neck_lengths > 0)
    head_radii, neck_lengths = np.exp(rng.normal(np.log([[0.145], [1.7]]), [[0.13], [0.25]], (2, len(spines))))
    changes = {
        "head_radii": head_radii,
        "neck_lengths": neck_lengths,
        "neck_radii": rng.uniform(0.045, 0.135, len(spines)),
    }
    return replace(spines, **{name: np.where(is_chosen, new, getattr(spines, name)) for name, new in changes.items()})


def classify_solid_spine(spines, index, is_over_shaft):
    """Return the allowed classes. Only clear cases have one, so that the expert's crops set the boundaries."""
    head, neck_length = spines.head_radii[index], spines.neck_lengths[index]
    projected_length = neck_length * np.hypot(*spines.directions[index, 1:])
    if head < 0.18 and projected_length > 0.9:
        return ~NOT_FILOPODIUM
    if head < 0.2 and neck_length > 0.9:
        return np.ones(len(CLASS_NAMES), bool)
    if neck_length < 0.05 or is_over_shaft:
        return np.array(CLASS_NAMES) == "stubby"
    return NOT_FILOPODIUM
