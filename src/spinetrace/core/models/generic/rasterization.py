"""Converts the smoother's estimates of generic objects to masks on the image's pixels."""

import numpy as np
from scipy import ndimage

from spinetrace.core.image.grid import Grid
from spinetrace.core.image.segmentation import PresenceState, Segmentation
from spinetrace.core.inference.smoother import Estimate
from spinetrace.core.levelset.space import LOG_SCALE, POSITION
from spinetrace.core.models.generic.appearance import AppearanceModel, MembershipEvidence, ObservedImage
from spinetrace.core.models.generic.state_space import GenericStateSpaceModel
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.imaging import warp_affine
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.tracking.candidates import CandidateMask
from spinetrace.core.tracking.confidence import estimate_confidence

_MIN_OBSERVED_FRACTION = 0.45  # of an object's pixels; with fewer it is unobservable


def create_candidate(
    model: GenericStateSpaceModel,
    grid: Grid,
    member_index: int,
    frame: int,
    frame_image: ObservedImage,
    appearance: AppearanceModel,
    estimate: Estimate,
) -> CandidateMask:
    """Create the segmentation and φ of one member of a group, before overlaps are resolved.

    Parameters
    ----------
    model : GenericStateSpaceModel
        Supplies the shape space.
    grid : Grid
        Maps the working grid to the image's pixels.
    member_index : int
        The object's index in its group.
    frame : int
        Index of the frame.
    frame_image : ObservedImage
        That frame's data.
    appearance : AppearanceModel
        The object's appearance in that frame.
    estimate : Estimate
        The smoothed posterior of the whole group.

    Returns
    -------
    CandidateMask
        With no φ if the object is absent.
    """
    member_space = model.member_spaces[member_index]
    member_state = model.split_state(estimate.state)[member_index]
    linearisation = model.space.linearise_curve(estimate.state)
    window = frame_image.crop_window(model.get_window(member_index, member_state[POSITION], member_state[LOG_SCALE]))
    grid_distance = Patch(*member_space.rasterize_distance(member_state, 1.0, 3.0))
    member_estimate = estimate
    if linearisation.components:
        linearisation, jacobian = linearisation.components[member_index]
        member_estimate = estimate._replace(covariance=jacobian @ estimate.covariance @ jacobian.T)
    confidence, _, probability_map = estimate_confidence(linearisation, member_estimate, grid_distance)
    y_px, x_px = grid.to_pixels(member_state[POSITION]).tolist()
    if estimate.presence <= 0.5:
        return CandidateMask(Segmentation(None, "absent", y_px, x_px, confidence), None)
    is_inside = grid_distance.values <= max(grid_distance.values.min(), 0)
    observed_fraction = grid_distance.crop_image(frame_image.observed)[is_inside].mean()
    state: PresenceState = "present" if observed_fraction > _MIN_OBSERVED_FRACTION else "unobservable"
    distance = Patch(*member_space.rasterize_distance(member_state, grid.axis_zooms, 3.0))
    class_probabilities: dict[str, float] = {}
    if not model.is_prior_free:
        evidence = MembershipEvidence.from_image(window, appearance)
        window_distance = window.image.crop_patch(grid_distance, np.float32(9))
        occluded = evidence.find_occluded_region(window_distance) & model.settings.occlusion
        correction = evidence.compute_edge_correction(occluded, appearance)
        affine = grid.get_patch_affine(distance) - [[0, 0, window.image.top], [0, 0, window.image.left]]
        distance.values[:] += warp_affine(correction, affine, distance.values.shape, 0.0)
        modes = [(estimate.mode_weight, estimate.state), *estimate.secondary_modes]
        weighted = [weight * model.compute_class_probabilities(mean, frame) for weight, mean in modes]
        class_probabilities = dict(zip(model.prior.class_names, np.sum(weighted, axis=0).tolist(), strict=True))
    segmentation = Segmentation(
        None,
        state,
        y_px,
        x_px,
        confidence * observed_fraction,
        "tracked",
        estimate.effective_particles,
        probability_map,
        class_probabilities=class_probabilities,
    )
    return CandidateMask(segmentation, distance)


def remove_small_components(distance: Array, allowed: Array, head_px: tuple[int, int], zoom: float) -> Array:
    """Threshold φ, then remove the holes and components under both 5 grid pixels and a tenth of the area.

    Parameters
    ----------
    distance : (height, width) ndarray of float32
        φ in grid pixels, sampled on the image's pixels.
    allowed : (height, width) ndarray of bool
        The pixels that no other object occupies.
    head_px : (int, int)
        Unused. It is part of the `MaskBuilder` signature.
    zoom : float
        Grid pixels per image pixel.

    Returns
    -------
    (height, width) ndarray of bool
    """
    inside = allowed & (distance <= max(distance.min(), 0))
    for value in (False, True):  # holes, then components
        labels, _ = ndimage.label(inside == value)
        areas_px = np.bincount(labels.ravel())
        min_area_px = min(5 / zoom**2, 0.1 * inside.sum())
        inside = inside ^ ((labels > 0) & (areas_px[labels] < min_area_px))
    return np.asarray(inside & allowed)
