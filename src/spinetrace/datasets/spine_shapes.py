"""A parametric 2D shape model of mushroom, stubby and thin spines and filopodia, and of their changes over time.

Sizes follow the summary statistics of the 300 outlines of Ghani et al. and the Champalimaud Foundation.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spinetrace.core.numerics.compiled import Array

_CLASS_PROBABILITIES = {"mushroom": 0.58, "stubby": 0.22, "thin": 0.2}
# Log-normal (median in µm, sigma) of: head radius, neck length, neck half-width, base half-width.
_SIZE_DISTRIBUTIONS = {
    "mushroom": ((0.44, 0.22), (0.5, 0.45), (0.15, 0.4), (0.35, 0.35)),
    "stubby": ((0.45, 0.18), (0.07, 0.7), (0.38, 0.25), (0.68, 0.25)),
    "thin": ((0.33, 0.22), (1.45, 0.25), (0.115, 0.3), (0.24, 0.35)),
    "filopodium": ((0.14, 0.12), (2.0, 0.25), (0.18, 0.12), (0.18, 0.3)),
}
# The Fourier terms of the head's contour, and their standard deviations in head radii.
_HARMONICS = np.arange(2, 6)
_HARMONIC_AMPLITUDES = np.array([0.055, 0.04, 0.022, 0.014])


@dataclass(frozen=True)
class SpineShape:
    """A spine with the centre of its head at the origin and its base at (`length`, 0).

    Attributes
    ----------
    class_name : str
        mushroom, stubby, thin or filopodium.
    head_radius, neck_length, neck_half_width, base_half_width : float
        In µm.
    coefficients : (16,) float64
        Standard normal values: 8 Fourier coefficients of the head's contour, then 8 for the neck and the base.
    """

    class_name: str
    head_radius: float
    neck_length: float
    neck_half_width: float
    base_half_width: float
    coefficients: Array

    @classmethod
    def from_rng(cls, rng: np.random.Generator, class_name: str | None = None) -> Self:
        """Sample a shape from the size distributions of a class.

        Parameters
        ----------
        rng : numpy.random.Generator
        class_name : str, optional
            By default it is sampled too, and is never filopodium.
        """
        class_name = class_name or str(rng.choice(list(_CLASS_PROBABILITIES), p=list(_CLASS_PROBABILITIES.values())))
        head_radius, neck_length, neck_half_width, base_half_width = (
            median * np.exp(sigma * np.clip(rng.normal(), -2.2, 2.2))
            for median, sigma in _SIZE_DISTRIBUTIONS[class_name]
        )
        neck_length = min(neck_length, 2.1)
        neck_half_width = float(np.clip(neck_half_width * (head_radius / 0.42) ** 0.6, 0.085, 0.95 * head_radius))
        base_half_width = min(max(base_half_width, neck_half_width), 0.95)
        return cls(class_name, head_radius, neck_length, neck_half_width, base_half_width, rng.normal(size=16))

    @property
    def length(self) -> float:
        """Distance from the centre of the head to the base, in µm."""
        return self.head_radius + self.neck_length

    def perturb_shape(self, rng: np.random.Generator, amplitude: float = 1.0) -> Self:
        """Return the shape one frame later: a random walk of the log sizes, and an AR(1) step of the coefficients.

        Parameters
        ----------
        rng : numpy.random.Generator
        amplitude : float
            Factor on the standard deviation of each step.
        """
        size_factors = np.exp(amplitude * rng.normal(size=4) * [0.012, 0.02, 0.03, 0.03])
        step = min(0.14 * amplitude, 1.0)
        return replace(
            self,
            head_radius=self.head_radius * size_factors[0],
            neck_length=self.neck_length * size_factors[1],
            neck_half_width=self.neck_half_width * size_factors[2],
            base_half_width=self.base_half_width * size_factors[3],
            coefficients=np.sqrt(1 - step**2) * self.coefficients + step * rng.normal(size=len(self.coefficients)),
        )

    def scale_volume(self, volume_factor: float) -> Self:
        """Return the shape with a larger or smaller head.

        Parameters
        ----------
        volume_factor : float
            Factor on the head's volume. The neck's width scales with the square root of the head's radius.
        """
        factor = volume_factor ** (1 / 3)
        return replace(self, head_radius=self.head_radius * factor, neck_half_width=self.neck_half_width * factor**0.5)

    def contains_points(self, axial_um: Array, lateral_um: Array) -> Array:
        """Test points against the smooth union (quadratic smooth minimum) of the head and the neck.

        Parameters
        ----------
        axial_um, lateral_um : float arrays of one shape
            Coordinates from the centre of the head: towards the base, and perpendicular to that.

        Returns
        -------
        bool array of the same shape
        """
        curvature, undulation, asymmetry, tilt, flare, taper, fillet, ovality = self.coefficients[8:]
        phases = np.arctan2(lateral_um, axial_um)[..., None] * _HARMONICS
        harmonics = self.coefficients[:4] * np.cos(phases) + self.coefficients[4:8] * np.sin(phases)
        radius_deviation = (_HARMONIC_AMPLITUDES * harmonics).sum(-1)
        lateral_scale = 1 + 0.06 * (1 + ovality) * np.tanh(axial_um / self.head_radius)
        head_distance = np.hypot(axial_um / 1.06, lateral_um * lateral_scale)
        head_distance -= self.head_radius * (1.03 + radius_deviation)

        fraction = np.clip(axial_um / self.length, 0, 1)
        neck_offset = self.neck_length * (
            0.075 * curvature * np.sin(np.pi * fraction) + 0.025 * undulation * np.sin(2 * np.pi * fraction)
        )
        base_distance = self.length - axial_um + 0.16 * tilt * lateral_um
        base_height = np.exp(0.3 * flare) * (0.06 + 0.3 * self.neck_half_width + 0.1 * self.base_half_width)
        base_weight = np.exp(-np.maximum(base_distance - 0.08, 0) / base_height)
        side_factor = 1 + 0.35 * asymmetry * np.sign(lateral_um - neck_offset)
        half_width = self.neck_half_width * np.exp(0.25 * taper * (0.6 - fraction))
        half_width = half_width + (self.base_half_width - self.neck_half_width) * base_weight * side_factor
        neck_distance = np.maximum(np.abs(lateral_um - neck_offset) - half_width, -axial_um)

        blend_width = 0.16 * np.exp(0.4 * fillet)
        smoothing = np.maximum(blend_width - np.abs(head_distance - neck_distance), 0) ** 2 / (4 * blend_width)
        distance = np.minimum(head_distance, neck_distance) - smoothing
        return np.asarray((distance < 0) & (base_distance > 0))
