"""Generates dendrites, spines, axons and debris in three dimensions.

Each structure is a union of balls: a (ball_count, 5) float64 array whose columns are z, y, x and radius in µm, and
fluorophore concentration.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import ndimage

from spinetrace.core.numerics.compiled import Array

RADIUS = 3
CONCENTRATION = 4
BALL_SPACING_UM = 0.1  # along a neurite
NO_BALLS = np.zeros((0, 5))
_NECK_BALL_COUNT = 28
# Probability, then the log-normal median (µm) and sigma of the head radius, and those of the neck length.
_CLASS_DISTRIBUTIONS = np.array(
    [
        (0.45, 0.31, 0.25, 0.55, 0.55),  # mushroom
        (0.22, 0.29, 0.25, 0.06, 0.70),  # stubby
        (0.28, 0.20, 0.22, 0.80, 0.50),  # thin
        (0.05, 0.14, 0.15, 1.70, 0.30),  # filopodium
    ]
)
_STUBBY_INDEX = 1


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Sample a value whose logarithm is uniformly distributed.

    Parameters
    ----------
    rng : numpy.random.Generator
    low, high : float
        Positive bounds of the value, not of its logarithm.
    """
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def generate_neurite(
    rng: np.random.Generator,
    origin_um: Array,
    azimuth: float,
    extents_um: tuple[float, float],
    radius_um: float,
    *,
    concentration: float = 1.0,
    tortuosity: float = 0.3,
    slope: float = 0.0,
    roughness: float = 0.08,
) -> Array:
    """Generate a tube whose direction, radius and concentration vary smoothly at random.

    Parameters
    ----------
    rng : numpy.random.Generator
    origin_um : (3,) float64
        A point (z, y, x) on the centreline.
    azimuth : float
        Direction at `origin_um`, in radians from +x towards +y.
    extents_um : tuple of float
        Length before and after `origin_um`.
    radius_um, concentration : float
        Medians along the tube.
    tortuosity : float
        Approximate standard deviation of the azimuth, in radians.
    slope : float
        Mean change of z per unit of lateral distance.
    roughness : float
        Approximate standard deviation of the log radius and of the log concentration.

    Returns
    -------
    (ball_count, 5) float64
    """
    origin_index = round(extents_um[0] / BALL_SPACING_UM)
    ball_count = round(sum(extents_um) / BALL_SPACING_UM) + 2

    def generate_noise(scale_um: float) -> Array:
        """Return Gaussian-filtered white noise of unit variance, with one value per ball."""
        sigma = scale_um / BALL_SPACING_UM
        margin = round(3 * sigma)
        noise = ndimage.gaussian_filter1d(rng.normal(size=ball_count + 2 * margin), sigma, truncate=3)
        return np.asarray(noise[margin : margin + ball_count] * np.sqrt(2 * np.sqrt(np.pi) * sigma))

    azimuths = tortuosity * (generate_noise(rng.uniform(1.5, 4)) + 0.4 * generate_noise(0.6))
    azimuths += azimuth - azimuths[origin_index]
    slopes = slope + 0.25 * tortuosity * generate_noise(2.5)
    tangents = np.column_stack([slopes, np.sin(azimuths), np.cos(azimuths)])
    centreline = np.cumsum(BALL_SPACING_UM * tangents / np.linalg.norm(tangents, axis=1, keepdims=True), axis=0)
    radii = radius_um * np.exp(roughness * (generate_noise(1.5) + 0.7 * generate_noise(0.3)))
    concentrations = concentration * np.exp(roughness * generate_noise(2))
    return np.column_stack([centreline - centreline[origin_index] + origin_um, radii, concentrations])


def add_varicosities(
    rng: np.random.Generator, neurite: Array, spacing_um: float, radius_um: float
) -> tuple[Array, Array]:
    """Add boutons or varicosities to a copy of a neurite, at the points of a Poisson process.

    Parameters
    ----------
    rng : numpy.random.Generator
    neurite : (ball_count, 5) float64
    spacing_um : float
        Mean distance between varicosities.
    radius_um : float
        Their median radius.

    Returns
    -------
    neurite : (ball_count, 5) float64
    varicosities : (varicosity_count, 5) float64
        The ball at the centre of each.
    """
    count = rng.poisson(len(neurite) * BALL_SPACING_UM / spacing_um)
    indices = rng.integers(0, len(neurite), count)
    peak_radii = radius_um * np.exp(rng.normal(0, 0.2, count))
    sigmas_um = peak_radii * rng.uniform(0.5, 1.4, count)
    z_scores = (np.arange(len(neurite))[:, None] - indices) * BALL_SPACING_UM / sigmas_um
    result = neurite.copy()
    result[:, RADIUS] = np.maximum(neurite[:, RADIUS], (peak_radii * np.exp(-0.5 * z_scores**2)).max(1, initial=0))
    return result, result[indices]


@dataclass(frozen=True)
class SpineSet:
    """The spines of one shaft. Lengths are in µm.

    Attributes
    ----------
    shaft_balls : (spine_count, 5) float64
        The ball of the shaft that each spine is attached to.
    directions : (spine_count, 3) float64
        Unit vectors from that ball to the head.
    head_radii : (spine_count,) float64
    neck_lengths : (spine_count,) float64
        Distance from the shaft's surface to the head's. Negative if the head overlaps the shaft.
    neck_radii, concentrations : (spine_count,) float64
    neck_deflections : (spine_count, 3) float64
        Displacement of the neck's midpoint from a straight line, per µm of neck length.
    lobe_offsets : (spine_count, 3) float64
        Offset of the head's two outer balls from its centre, in head radii.
    """

    shaft_balls: Array
    directions: Array
    head_radii: Array
    neck_lengths: Array
    neck_radii: Array
    concentrations: Array
    neck_deflections: Array
    lobe_offsets: Array

    @classmethod
    def from_rng(
        cls,
        rng: np.random.Generator,
        shaft: Array,
        count: int,
        *,
        size: float = 1.0,
        concentration: float = 1.0,
        flatness: float = 0.0,
    ) -> Self:
        """Sample spines at uniformly distributed positions along a shaft.

        Parameters
        ----------
        rng : numpy.random.Generator
        shaft : (ball_count, 5) float64
        count : int
            Number of spines.
        size : float
            Factor on the radii of heads and necks.
        concentration : float
            Median concentration, relative to the shaft's.
        flatness : float
            At 0 the spines point in all directions around the shaft, and at 1 only laterally.
        """
        indices = rng.integers(0, len(shaft) - 1, count)
        tangents = _normalize_rows(shaft[indices + 1, :3] - shaft[indices, :3])
        laterals = _normalize_rows(np.cross(tangents, [1.0, 0, 0]))
        angles = rng.uniform(0, 2 * np.pi, (count, 1))
        normals = np.cos(angles) * laterals + (1 - flatness) * np.sin(angles) * np.cross(tangents, laterals)
        class_indices = rng.choice(len(_CLASS_DISTRIBUTIONS), count, p=_CLASS_DISTRIBUTIONS[:, 0])
        _, head_median, head_sigma, length_median, length_sigma = _CLASS_DISTRIBUTIONS[class_indices].T
        head_radii = size * head_median * np.exp(head_sigma * rng.normal(size=count).clip(-2, 2.2))
        neck_lengths = np.minimum(length_median * np.exp(length_sigma * rng.normal(size=count)), 2.6)
        is_stubby = class_indices == _STUBBY_INDEX
        return cls(
            shaft_balls=shaft[indices],
            directions=_normalize_rows(_normalize_rows(normals) + tangents * rng.normal(0, 0.33, (count, 1))),
            head_radii=head_radii,
            neck_lengths=neck_lengths - is_stubby * head_radii * rng.uniform(0, 0.7, count),
            neck_radii=np.where(
                is_stubby, head_radii * rng.uniform(0.5, 0.9, count), size * rng.uniform(0.04, 0.13, count)
            ),
            concentrations=shaft[indices, CONCENTRATION] * concentration * np.exp(rng.normal(0, 0.2, count)),
            neck_deflections=rng.normal(0, 0.1, (count, 3)),
            lobe_offsets=rng.normal(0, 0.22, (count, 3)),
        )

    def __len__(self) -> int:
        return len(self.head_radii)

    def __getitem__(self, selection: Array) -> Self:
        return type(self)(*(values[selection] for values in vars(self).values()))

    @property
    def head_centres(self) -> Array:
        """(spine_count, 3) z, y and x in µm."""
        distances = self.shaft_balls[:, RADIUS] + self.neck_lengths + self.head_radii
        return np.asarray(self.shaft_balls[:, :3] + self.directions * distances[:, None])

    @property
    def lengths(self) -> Array:
        """(spine_count,) distance from the shaft's surface to the tip, in µm."""
        return np.asarray(self.neck_lengths + 2 * self.head_radii)

    def compute_protrusions(self, shaft: Array) -> Array:
        """Compute the distance from each head's centre to the shaft's edge, in a projection along z.

        Parameters
        ----------
        shaft : (ball_count, 5) float64

        Returns
        -------
        (spine_count,) float64
            In µm. Negative for a head above or below the shaft.
        """
        distances = np.linalg.norm(self.head_centres[:, None, 1:] - shaft[:, 1:3], axis=2) - shaft[:, RADIUS]
        return np.asarray(distances.min(1))

    def perturb_shapes(self, rng: np.random.Generator, amplitude: float) -> Self:
        """Return the same spines at another time, with noise on their directions, head radii and neck lengths.

        Parameters
        ----------
        rng : numpy.random.Generator
        amplitude : float
            Factor on the noise. 1 corresponds to sessions on different days.
        """
        count = len(self)
        return replace(
            self,
            directions=_normalize_rows(self.directions + rng.normal(0, 0.09 * amplitude, (count, 3))),
            head_radii=self.head_radii * np.exp(rng.normal(0, 0.07 * amplitude, count)),
            neck_lengths=self.neck_lengths * np.exp(rng.normal(0, 0.12 * amplitude, count)),
        )

    def build_balls(self) -> Array:
        """Return the (spine_count, ball_count, 5) balls of the spines: those of the neck, then three of the head."""
        fractions = np.linspace(0, 1, _NECK_BALL_COUNT)[:, None]
        starts = self.shaft_balls[:, :3] + self.directions * self.shaft_balls[:, RADIUS, None] * 0.8
        deflections_um = self.neck_deflections * np.maximum(self.neck_lengths, 0)[:, None]
        centrelines = starts[:, None] + fractions * (self.head_centres - starts)[:, None]
        centrelines = centrelines + np.sin(np.pi * fractions) * deflections_um[:, None]
        necks = np.concatenate([centrelines, self.neck_radii[:, None, None] * (1 + 0.5 * (1 - fractions) ** 4)], axis=2)
        lobe_offsets_um = self.lobe_offsets * self.head_radii[:, None]
        lobe_radii = self.head_radii * (1 - 0.4 * np.linalg.norm(self.lobe_offsets, axis=1)).clip(0.6)
        lobes = [np.column_stack([self.head_centres + side * lobe_offsets_um, lobe_radii]) for side in (-1, 0, 1)]
        geometry = np.concatenate([necks, np.stack(lobes, axis=1)], axis=1)
        concentrations = np.broadcast_to(self.concentrations[:, None, None], (*geometry.shape[:2], 1))
        return np.concatenate([geometry, concentrations], axis=2)


def generate_axon(rng: np.random.Generator, size_um: Array) -> tuple[Array, Array]:
    """Generate an axon that crosses the imaged volume.

    Parameters
    ----------
    rng : numpy.random.Generator
    size_um : (3,) float64
        Depth, height and width of the volume.

    Returns
    -------
    axon : (ball_count, 5) float64
    boutons : (bouton_count, 5) float64
        The ball at the centre of each bouton.
    """
    diagonal_um = float(np.hypot(*size_um[1:]))
    axon = generate_neurite(
        rng,
        rng.uniform(0, size_um),
        rng.uniform(0, 2 * np.pi),
        (diagonal_um, diagonal_um),
        sample_log_uniform(rng, 0.05, 0.22),
        concentration=sample_log_uniform(rng, 0.2, 1.3),
        tortuosity=rng.uniform(0.05, 0.6),
        slope=rng.normal(0, 0.2),
        roughness=rng.uniform(0.02, 0.25),
    )
    return add_varicosities(rng, axon, rng.uniform(2.5, 10), rng.uniform(0.24, 0.5))


def generate_debris(rng: np.random.Generator, size_um: Array, count: int) -> Array:
    """Generate isolated puncta, which also model neurites that cross the focal plane steeply.

    Parameters
    ----------
    rng : numpy.random.Generator
    size_um : (3,) float64
        Depth, height and width of the volume.
    count : int
        Number of puncta.

    Returns
    -------
    (count, 5) float64
    """
    radii = np.exp(rng.normal(-1.05, 0.4, count))
    concentrations = np.exp(rng.normal(-1.1, 0.7, count))
    return np.column_stack([rng.uniform(0, size_um, (count, 3)), radii, concentrations])


def _normalize_rows(vectors: Array) -> Array:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))
