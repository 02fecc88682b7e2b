"""Fits the probability of a gain or a loss to stacks that a person has marked, and prints its calibration.

Usage: python benchmarks/events.py DIRECTORY...

Each directory has `image.tif`, `times.csv`, and `truth.csv` with the columns spine, frame, y and x. Spine 0 marks a
spine of another dendrite. The calibration is cross-validated: each directory is predicted by a fit to the others.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment, minimize
from scipy.special import expit

from spinetrace.api.inputs import load_image
from spinetrace.core.detection.events import EventFeatures
from spinetrace.core.detection.site_detections import SiteDetections
from spinetrace.core.frames.series_model import SeriesModel
from spinetrace.io.calibration import build_series
from spinetrace.io.priors import load_builtin_prior

MATCH_DISTANCE_UM = 1.2  # marks lie on tips, and sites on heads
MARKED_ZONE_UM = 3.0  # further from every mark, a dendrite was not scored
RIDGE_PRECISION = 8.0  # of the Gaussian prior on the coefficient of a standardized feature
FEATURES = list(EventFeatures._fields)


def list_marked_events(marks):
    """Return a row for each gain and loss of the marked spines, at the mark of the day on which it is present."""
    marks = marks[marks.spine > 0]
    cells = set(zip(marks.spine, marks.frame, strict=True))
    rows = []
    for mark in marks.itertuples():
        if mark.frame > 0 and (mark.spine, mark.frame - 1) not in cells:
            rows.append((True, mark.frame, mark.y, mark.x))
        if mark.frame < marks.frame.max() and (mark.spine, mark.frame + 1) not in cells:
            rows.append((False, mark.frame + 1, mark.y, mark.x))
    return pd.DataFrame(rows, columns=["is_gain", "frame", "y", "x"])


def list_detected_events(series, marks):
    """Return the features of each event near the marked dendrite, including those too improbable to count."""
    detections = SiteDetections.from_series(SeriesModel(series, {}, {}), load_builtin_prior().detector, 1, None)
    rows = []
    for site in np.flatnonzero(detections.is_spine(0.5)):
        estimates = detections.estimate_site_states(site, {}, 0)
        for event in dict.fromkeys(estimate.event for estimate in estimates.values() if estimate.event):
            present_frame, absent_frame = detections.keyframes[[event.present_index, event.absent_index]]
            y, x = series.grid.to_pixels(estimates[present_frame].position_grid[1:])
            frame_marks = marks[marks.frame == present_frame]
            distances_um = np.hypot(frame_marks.y - y, frame_marks.x - x) * series.pixel_size
            if distances_um.min() < MARKED_ZONE_UM and frame_marks.spine[distances_um.idxmin()] > 0:
                frames = sorted((present_frame, absent_frame))
                rows.append((present_frame > absent_frame, *frames, y, x, *event.features))
    return pd.DataFrame(rows, columns=["is_gain", "since", "frame", "y", "x", *FEATURES])


def label_events(directory):
    """Return the detected events of one directory, and whether each matches a marked event, one to one."""
    image, _ = load_image(directory / "image.tif", None, None, None)
    times = directory / "times.csv"
    series = build_series(image, pixel_size=None, z_step=None, times=times, frame_interval=None, zoom=None)
    marks = pd.read_csv(directory / "truth.csv")
    marked = list_marked_events(marks)
    events = list_detected_events(series, marks)
    offsets_px = events[["y", "x"]].to_numpy()[:, None] - marked[["y", "x"]].to_numpy()
    is_match = np.linalg.norm(offsets_px, axis=2) * series.pixel_size <= MATCH_DISTANCE_UM
    is_match &= events[["is_gain"]].to_numpy() == marked.is_gain.to_numpy()
    is_match &= events[["since"]].to_numpy() < marked.frame.to_numpy()
    is_match &= events[["frame"]].to_numpy() >= marked.frame.to_numpy()
    rows, columns = linear_sum_assignment(is_match, maximize=True)
    return events.assign(is_marked=events.index.isin(rows[is_match[rows, columns]]), source=directory.name)


def fit_coefficients(events):
    """Return the coefficients of a ridge logistic regression."""
    features = events[FEATURES].to_numpy(float)
    signs = np.where(events.is_marked, 1, -1)

    def compute_loss(coefficients):
        penalty = 0.5 * RIDGE_PRECISION * features.var(0) @ coefficients**2
        return np.logaddexp(0, -signs * (features @ coefficients)).sum() + penalty

    return minimize(compute_loss, np.zeros(len(FEATURES))).x


def main():
    events = pd.concat([label_events(Path(name)) for name in sys.argv[1:]], ignore_index=True)
    print(EventFeatures(*fit_coefficients(events).round(2).tolist()))
    for source, held_out in events.groupby("source"):
        coefficients = fit_coefficients(events[events.source != source])
        events.loc[held_out.index, "probability"] = expit(held_out[FEATURES].to_numpy(float) @ coefficients)
    quartiles = pd.qcut(events.probability, 4, labels=False)
    print(events.groupby(quartiles)[["probability", "is_marked"]].agg("mean").round(2), len(events), "events")


if __name__ == "__main__":
    main()
