"""Runs the detector over a series at most once, for any number of threads."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from threading import Lock

from spinetrace.core.detection.adaptation import Detector
from spinetrace.core.detection.site_detections import SiteDetections
from spinetrace.core.frames.series_model import SeriesModel


class DetectionCache:
    """A thread-safe cache of the site detections of the most recent series model and detector network."""

    def __init__(self) -> None:
        self._detections: SiteDetections | None = None
        self._lock = Lock()

    def get_detections(
        self,
        series_model: SeriesModel,
        detector: Detector,
        thread_count: int,
        progress: Callable[[int, int], None] | None = None,
    ) -> SiteDetections:
        """Return the site detections, and compute them if they are not cached. Other callers wait meanwhile.

        Parameters
        ----------
        series_model : SeriesModel
            The registered series.
        detector : Detector
            Scores the sites. Detectors that differ only in their fine-tuning share one cache entry.
        thread_count : int
            The number of threads that run the network.
        progress : callable, optional
            Called with the number of keyframes done and their total, while the network runs.

        Returns
        -------
        SiteDetections
            The sites of the whole series, scored by `detector`.
        """
        with self._lock:
            detections = self._detections
            if (
                detections is None
                or detections.series_model is not series_model
                or detections.detector.network is not detector.network
            ):
                detections = SiteDetections.from_series(series_model, detector, thread_count, progress)
                self._detections = detections
            return replace(detections, detector=detector)


@dataclass(frozen=True, eq=False)
class LazyDetections:
    """The site detections of one tracking job, computed only if a track enters a new imaging session.

    Attributes
    ----------
    cache : DetectionCache
        Shared between jobs.
    series_model : SeriesModel
        The registered series, as it was when the job was created.
    detector : Detector
        Scores the sites.
    thread_count : int
        The number of threads that run the network.
    """

    cache: DetectionCache
    series_model: SeriesModel
    detector: Detector
    thread_count: int

    def get_detections(self) -> SiteDetections:
        """Return the site detections. The first call for a series runs the network."""
        return self.cache.get_detections(self.series_model, self.detector, self.thread_count)
