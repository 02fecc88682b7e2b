"""Detects short runs of frames in which a spine is partly occluded or wrongly segmented.

One frame cannot distinguish an occlusion from shrinkage. So the filter follows the data, and is rolled back only if
the spine's appearance soon returns to its baseline. A lasting change is reported in the frame in which it occurred.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from spinetrace.core.inference.particles import ParticleSet
from spinetrace.core.numerics.compiled import Array


class Parameters(NamedTuple):
    """Thresholds of occlusion detection. A deviation is as `Appearance.compute_deviation` returns it."""

    max_frame_count: int = 3  # of one run
    onset_area_change: float = 0.12  # of the log area of the network's mask
    onset_dimming: float = 0.14  # of the log fluorescence inside the predicted curve
    recovery_fraction: float = 0.55  # of the run's peak deviation; below it the spine has recovered
    max_recovered_deviation: float = 2.5
    severe_deviation: float = 3.0  # a run with less is segmentation noise, and leaves the volumes reliable
    growth_brightening: float = 0.15  # of the log fluorescence: a mask that grows with this is true growth


PARAMETERS = Parameters()


class Appearance(NamedTuple):
    """The two statistics by which an occlusion is detected.

    Attributes
    ----------
    log_area : float
        Log of the area of the network's mask, in grid pixels.
    log_intensity : float
        Log of the mean intensity inside the predicted curve, corrected for photobleaching.
    """

    log_area: float
    log_intensity: float

    def compute_deviation(self, baseline: Appearance) -> float:
        """Compute the distance from `baseline`, counting only changes typical of occlusion or a network error.

        Parameters
        ----------
        baseline : Appearance
            The spine's appearance in recent unoccluded frames.

        Returns
        -------
        float
            A run of deviant frames starts above 1.
        """
        area_change = self.log_area - baseline.log_area
        brightening = self.log_intensity - baseline.log_intensity
        if area_change > 0 and brightening > PARAMETERS.growth_brightening:
            return 0.0
        return math.hypot(area_change / PARAMETERS.onset_area_change, min(brightening, 0) / PARAMETERS.onset_dimming)


class PredictionStep(NamedTuple):
    """The arguments of one call of `Track.shift_modes`, recorded so that it can be replayed."""

    frame: int
    elapsed_steps: float
    state_change: Array


@dataclass
class Checkpoint:
    """The state of a track before a run of deviant frames.

    Attributes
    ----------
    modes : list of ParticleSet
        The posterior.
    presence : float
        The probability that the spine was present.
    amplitude : float
        The head's baseline amplitude.
    baseline : Appearance
        The baseline appearance.
    peak_deviation : float
        The largest deviation of the run so far.
    prediction_steps : list of PredictionStep
        One for each frame of the run.
    """

    modes: list[ParticleSet]
    presence: float
    amplitude: float
    baseline: Appearance
    peak_deviation: float
    prediction_steps: list[PredictionStep] = field(default_factory=list)

    @property
    def is_severe(self) -> bool:
        """Whether the run is an occlusion, and not only segmentation noise."""
        return self.peak_deviation > PARAMETERS.severe_deviation

    def predict_state(self) -> Array:
        """Return the mean state before the run, moved with the tissue into the latest frame."""
        return np.asarray(self.modes[0].mean + sum(step.state_change for step in self.prediction_steps))

    def is_superseded(self, deviation: float) -> bool:
        """Return whether `deviation` starts an occlusion within a run that was only noise so far."""
        return not self.is_severe and deviation > 2 * self.peak_deviation

    def check_recovery(self, appearance: Appearance) -> bool:
        """Update `peak_deviation`, and test whether the spine has returned to its baseline.

        Parameters
        ----------
        appearance : Appearance
            Measured in the latest frame, at `predict_state()`.

        Returns
        -------
        bool
        """
        deviation = appearance.compute_deviation(self.baseline)
        self.peak_deviation = max(self.peak_deviation, deviation)
        return deviation < min(PARAMETERS.recovery_fraction * self.peak_deviation, PARAMETERS.max_recovered_deviation)
