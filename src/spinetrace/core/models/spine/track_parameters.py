"""The constants of `SpineTrack`."""

from dataclasses import dataclass

from spinetrace.core.image.grid import MICRON


@dataclass(frozen=True)
class Parameters:
    """`_grid` means grid pixels. An update rate is the newest frame's weight in an exponential moving average."""

    data_weight: float = 1.0  # λ
    first_symmetry_count: int = 4  # network runs in the first frame of a session
    restart_dice_ratio: float = 0.88  # of a curve's expected Dice to the network mask's; below it the curve restarts
    regime_update_rate: float = 0.15  # of a spine's own probabilities of the motion regimes
    regime_prior_weight: float = 0.2  # of the model's regime probabilities, so that a stationary spine can still jump
    depth_update_rate: float = 0.6  # from the depth of the surrounding tissue to that of the head
    log_brightness_sigma: float = 0.2  # of the log of a head's measured amplitude
    peak_fraction: float = 0.35  # a head's amplitude over its curve's brightness, after the dome profile and blur
    loss_amplitude_fraction: float = 0.3  # of the baseline amplitude, at which the amplitude's presence logit is 0
    amplitude_slope: float = 7.0  # presence logit per e-fold of amplitude
    network_slope: float = 0.7  # presence logit per unit of the network's presence logit
    max_network_logit: float = 6.0
    max_amplitude_ratio: float = 1.5  # to the baseline in its update, so that a transient does not raise it
    baseline_update_rate: float = 0.25  # of the baseline amplitude
    search_fraction: float = 0.6  # of the baseline amplitude; below it the head is sought along the whole spine
    seed_mask_weight: float = 0.15  # per grid pixel², of the term that draws the curve to a seed's rough mask
    anchor_weight: float = 0.3  # the same for an anchor's exact mask
    target_sigma_grid: float = 0.2 * MICRON  # of the band about a drawn outline in which φ is known
    max_excess_blur_grid: float = 0.3 * MICRON  # σ beyond the series's own; more spreads a head outside its outline
    confident_logit: float = 3.0  # of the outline network's presence, which substitutes for a peak of the detector
    site_sigma_grid: float = 0.12 * MICRON  # of a head about the detector's peak


PARAMETERS = Parameters()
