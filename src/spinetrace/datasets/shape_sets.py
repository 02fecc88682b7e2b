"""Shape data sets generated from the descriptions in the two source publications, whose data are not public."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import interpolate, ndimage

from spinetrace.core.numerics.compiled import Array

SYNTHETIC_NOISE = 2.0
"""Standard deviation at a contrast of 1, for which plain Chan-Vese scores about as it does in the thesis."""
_Y, _X = np.indices((80, 80)) - np.array([48, 40])[:, None, None]
FINGER_OCCLUSION = 1, (np.hypot(_Y, _X) > 15) & (_Y < 3) & ((_X < 0.75 * _Y - 3) | (_X > 1.5 - 0.17 * (_Y + 10)))
"""Index of the thumb and the last two fingers of an open hand, in its second frame."""
Strokes = Sequence[Sequence[tuple[float, float]]]

_RING = [(float(-np.cos(angle)), float(-0.8 * np.sin(angle))) for angle in np.linspace(0, 2 * np.pi, 25)]
_STEM = [(-1, -0.7), (1, -0.7)]
_TOP = [(-1, -0.7), (-1, 0.8)]
_BOTTOM = [(1, -0.7), (1, 0.8)]
_MIDDLE = [(0, -0.7), (0, 0.6)]
# For each class, its sequence count and its (y, x) strokes at four time points.
# Under occlusion, E without its bottom stroke equals F, and O without its right side equals C.
_SEQUENCES: dict[str, tuple[int, list[Strokes]]] = {
    "e": (
        8,
        [
            [_STEM, _BOTTOM],
            [_STEM, _BOTTOM, [(-1, -0.7), (-1, 0)]],
            [_STEM, _BOTTOM, _TOP],
            [_STEM, _BOTTOM, _TOP, _MIDDLE],
        ],
    ),
    "f": (8, [[_TOP, [(-1, 0.05), (1, 0.05)]], [_TOP, [(-1, -0.2), (1, -0.6)]], [_TOP, _STEM], [_TOP, _STEM, _MIDDLE]]),
    "o": (
        11,
        [
            [[(-1, -0.8), (1, 0.8)], [(-1, 0.8), (1, -0.8)]],
            [[(-1, -0.8), (1, 0), (-1, 0.8)]],
            [[(-1, -0.8), *_RING[6:19], (-1, 0.8)]],
            [_RING],
        ],
    ),
    "c": (
        8,
        [
            [[(-1, -0.8), (-1, 0.8), (1, -0.8), (1, 0.8)]],
            [[(-1, 0.8), (-0.4, -0.6), (0.4, 0.6), (1, -0.8)]],
            [[(-1, 0.7), (0, -0.8), (1, 0.7)]],
            [[*_RING[22:], *_RING[:15]]],
        ],
    ),
}
_LETTERS: dict[str, Strokes] = {
    "o": [
        [(-0.9, 0.1), (-0.5, -0.6), (0.5, -0.7), (1, 0), (0.4, 0.65), (-0.6, 0.55), (-0.9, 0), (-0.6, 0.7), (-0.7, 1.3)]
    ],
    "a": [
        [(-0.7, 0.5), (-0.9, -0.1), (-0.2, -0.7), (0.8, -0.5), (0.6, 0.3), (-0.8, 0.55)],
        [(-0.8, 0.55), (0.7, 0.65), (0.8, 1.3)],
    ],
    "n": [[(-0.9, -0.7), (0, -0.65), (1, -0.7)], [(0.2, -0.65), (-0.8, 0), (-0.5, 0.6), (0.7, 0.6), (0.9, 1)]],
    "A": [[(1.2, -0.9), (-1.4, 0)], [(-1.4, 0), (1.2, 1.1)], [(0.3, -0.6), (0.3, 1.3)]],
    "N": [[(1.2, -0.7), (-1.3, -0.7)], [(-1.3, -0.7), (1.2, 0.8)], [(1.2, 0.8), (-1.3, 0.8)]],
}


@dataclass(frozen=True)
class LabelSequence:
    """The ground truth of one generated sequence.

    Attributes
    ----------
    class_name : str
    labels : (frame_count, height, width) uint8
        The object's number at each pixel, or 0.
    """

    class_name: str
    labels: Array

    @property
    def centroids(self) -> Array:
        """(object_count, 2) y and x in the first frame, in pixels."""
        return np.array([np.argwhere(self.labels[0] == index + 1).mean(0) for index in range(self.labels.max())])

    def erase_region(self, region: Any) -> Array:
        """Return a copy of `labels` with a simulated occlusion.

        Parameters
        ----------
        region : NumPy index
            The elements of `labels` to set to 0.
        """
        labels = self.labels.copy()
        labels[region] = 0
        return labels


def generate_synthetic_set() -> list[LabelSequence]:
    """Generate 35 aligned sequences of 4 frames, in 4 classes. Within a class they differ mainly in stroke width."""
    rng = np.random.default_rng(1)
    sequences = []
    for class_name, (count, strokes_by_frame) in _SEQUENCES.items():
        for half_width in np.linspace(3, 6, count):
            scale = 19 * np.exp(rng.normal(0, 0.03, 2))
            centre = 35.5 + rng.normal(0, 0.7, 2)
            masks = [
                _draw_polylines([centre + scale * np.array(stroke) for stroke in strokes], half_width, (72, 72))
                for strokes in strokes_by_frame
            ]
            sequences.append(LabelSequence(class_name, np.array(masks, np.uint8)))
    return sequences


def generate_hand_set() -> list[LabelSequence]:
    """Generate 77 sequences of 2 frames: a fist that becomes a V sign, or a pointing hand that opens."""
    rng = np.random.default_rng(2)
    sequences = []
    gestures = {"v": (40, [(), (1, 2)]), "open": (37, [(1,), (0, 1, 2, 3, 4)])}  # count, extended fingers by frame
    knuckles = np.array([(3, -9), (-9, -8), (-11, -2), (-10, 4), (-7, 9)])
    centre = 48, 40
    for class_name, (count, fingers_by_frame) in gestures.items():
        for _ in range(count):
            scale = np.exp(rng.normal(0, 0.04))
            finger_half_width = rng.uniform(2.3, 3.1)
            angle = rng.normal(0, 0.04)
            extended_lengths = np.array([17, 24, 26, 24, 19]) * np.exp(rng.normal(0, 0.05, 5))
            finger_angles = np.array([-1.05, -0.3, 0.02, 0.33, 0.7]) + rng.normal(0, 0.04, 5)
            transform = scale * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
            palm = np.array([(-2, 0), (3, 0)]) @ transform + centre
            wrist = np.array([(8, 0), (17, 0)]) @ transform + centre
            body = _draw_polylines([palm], 11.5 * scale, (80, 80)) | _draw_polylines([wrist], 7.5 * scale, (80, 80))
            masks = []
            for extended_fingers in fingers_by_frame:
                lengths = np.where(np.isin(np.arange(5), extended_fingers), extended_lengths, 4)
                tips = knuckles + lengths[:, None] * np.column_stack([-np.cos(finger_angles), np.sin(finger_angles)])
                fingers = [np.array(endpoints) @ transform + centre for endpoints in zip(knuckles, tips, strict=True)]
                masks.append(body | _draw_polylines(fingers, finger_half_width, (80, 80)))
            sequences.append(LabelSequence(class_name, np.array(masks, np.uint8)))
    return sequences


def generate_handwriting_set() -> list[LabelSequence]:
    """Generate cursive words: ten of "on", five of "an" and five of "AN". The two letters are objects 1 and 2."""
    rng = np.random.default_rng(3)
    sequences = []
    for word, count in (("on", 10), ("an", 5), ("AN", 5)):
        for _ in range(count):
            # Both letters have one writer, so they have the same slant, scale and stroke width.
            slant = rng.normal(0.15, 0.14)
            scale = 13 * np.exp(rng.normal(0, [0.09, 0.06]))
            half_width = rng.uniform(1.7, 2.8)
            labels = np.zeros((64, 88), np.uint8)
            for number, (letter, x_offset) in enumerate(zip(word, (-1, 1), strict=True), 1):
                polylines = []
                for stroke in _LETTERS[letter]:
                    points = (np.array(stroke) + rng.normal(0, 0.04, (len(stroke), 2)) + (0, x_offset)) * scale
                    curve = interpolate.make_interp_spline(np.arange(len(points)), points, min(len(points) - 1, 2))
                    y, x = curve(np.linspace(0, len(points) - 1, 6 * len(points))).T
                    polylines.append(np.column_stack([y + 32, x - slant * y + 43]))
                labels[_draw_polylines(polylines, half_width, labels.shape)] = number
            sequences.append(LabelSequence(word, labels[None]))
    return sequences


def generate_car_set() -> list[LabelSequence]:
    """Generate ten cars in side view. The body is object 1, the windows are 2, and the wheels are 3 and 4."""
    rng = np.random.default_rng(4)
    sequences = []
    y, x = np.indices((72, 128)) - np.array([40, 64])[:, None, None]
    for _ in range(10):
        size_factors = np.exp(rng.normal(0, 0.06) + rng.normal(0, 0.05, 3))
        half_length, half_height, wheel_radius = np.array([42, 8, 6.5]) * size_factors
        roof_size = rng.random()  # a longer roof is also higher
        roof_knots = [-1, -0.62 - 0.33 * roof_size, -0.38 - 0.42 * roof_size, 0.15, 0.5, 1]
        roof_profile = np.interp(x / half_length, roof_knots, [0, 0.1, 1, 1, 0.1, -0.35])
        top = -half_height - (10 + 3 * roof_size) * roof_profile
        labels = ((y > top) & (y < half_height) & (np.abs(x) < half_length)).astype(np.uint8)
        labels[(labels > 0) & (y > top + 2.5) & (y < -half_height - 0.5)] = 2
        for number, axle_x in ((3, -0.6), (4, 0.62)):
            labels[np.hypot(y - half_height, x - axle_x * half_length) < wheel_radius] = number
        sequences.append(LabelSequence("car", labels[None]))
    return sequences


def render_with_noise(labels: Array, noise_sigma: float, rng: np.random.Generator) -> Array:
    """Render objects at intensity 1 on a background of 0, with additive Gaussian noise.

    Parameters
    ----------
    labels : integer or bool array
        Positive in the objects.
    noise_sigma : float
        Standard deviation of the noise.
    rng : numpy.random.Generator

    Returns
    -------
    float32 array with the shape of `labels`
    """
    return np.asarray((labels > 0) + rng.normal(0, noise_sigma, labels.shape), np.float32)


def render_street_scene(car_labels: Array, rng: np.random.Generator) -> Array:
    """Render a car among random rectangles, with an occluding post, uneven illumination and noise.

    Parameters
    ----------
    car_labels : (1, height, width) uint8
        From `generate_car_set`.
    rng : numpy.random.Generator

    Returns
    -------
    (1, height, width) float32
    """
    shape = car_labels.shape[1:]
    image = np.full(shape, 0.45)
    for _ in range(30):
        top, left = rng.integers(-10, shape)
        height, width = rng.integers(4, 28, 2)
        image[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)] = rng.uniform(0.05, 0.9)
    intensities = np.array([0, rng.uniform(0.65, 0.85), 0.3, 0.12, 0.12])
    image = np.where(car_labels[0] > 0, intensities[car_labels[0]], image)
    post_x = rng.integers(30, 95)
    image[:, post_x : post_x + 7] = 0.45
    illumination = 1 + 0.15 * np.sin(np.indices(shape)[1] / 20 + rng.uniform(0, 6))
    image = ndimage.gaussian_filter(image, 0.7) * illumination
    return np.asarray(image + rng.normal(0, 0.1, shape), np.float32)[None]


def _draw_polylines(polylines: Sequence[Array], half_width: float, shape: tuple[int, ...]) -> Array:
    """Return the mask of the pixels within `half_width` of any of the (point_count, 2) polylines."""
    pixels = np.indices(shape).reshape(2, -1).T[:, None]
    starts = np.vstack([polyline[:-1] for polyline in polylines])
    segments = np.vstack([np.diff(polyline, axis=0) for polyline in polylines])
    fractions = np.clip(((pixels - starts) * segments).sum(2) / ((segments**2).sum(1) + 1e-9), 0, 1)
    squared_distances = ((pixels - starts - fractions[..., None] * segments) ** 2).sum(2).min(1)
    return np.asarray((squared_distances < half_width**2).reshape(shape))
