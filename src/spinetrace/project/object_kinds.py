"""The kinds of object that are tracked. A kind supplies the tracker's model and selects the table's columns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, override

from spinetrace.core.detection.cache import DetectionCache, LazyDetections
from spinetrace.core.frames.series_model import SeriesModel
from spinetrace.core.models.generic.model import GenericModel
from spinetrace.core.models.spine.model import SpineModel
from spinetrace.core.priors.shapes import ShapePrior
from spinetrace.core.settings import Settings
from spinetrace.core.tracking.tracker import TrackingModel
from spinetrace.project.state import ProjectState

ColumnGroup = Literal["spine_measurements", "shape_classes"]
"""Columns of the measurements table beyond those that every object has."""


@dataclass(frozen=True)
class ModelInputs:
    """The parts of a project from which a tracking model is created.

    Attributes
    ----------
    settings : Settings
        The settings for tracking and measurement.
    prior : ShapePrior
        The shape prior, with the networks if the objects are spines.
    series_model : SeriesModel
        The series. It is registered only if the model uses the registration.
    state : ProjectState
        The model copies what it needs, so later edits do not affect it.
    detection_cache : DetectionCache
        The site detections, shared between jobs.
    """

    settings: Settings
    prior: ShapePrior
    series_model: SeriesModel
    state: ProjectState
    detection_cache: DetectionCache


class ObjectKind(ABC):
    """What depends on the kind of object that a prior describes.

    Attributes
    ----------
    is_spine : bool
        Whether the objects are spines. Only spines have a dendrite, a detector, photometry and sizes in µm.
    """

    is_spine: bool

    @abstractmethod
    def create_model(self, inputs: ModelInputs) -> TrackingModel[Any, Any]:
        """Create the tracking model from a snapshot of `inputs`."""

    @abstractmethod
    def get_column_groups(self, prior: ShapePrior) -> tuple[ColumnGroup, ...]:
        """Return the further columns that the measurements table has when tracking with `prior`."""


class SpineKind(ObjectKind):
    """Dendritic spines, which are segmented by a network and measured against their shaft."""

    is_spine = True

    @override
    def create_model(self, inputs: ModelInputs) -> SpineModel:
        detector = inputs.prior.detector
        assert detector is not None
        state = inputs.state
        detections = LazyDetections(inputs.detection_cache, inputs.series_model, detector, inputs.settings.threads)
        return SpineModel(
            inputs.settings, inputs.prior, inputs.series_model, detections, dict(state.seeds), dict(state.references)
        )

    @override
    def get_column_groups(self, prior: ShapePrior) -> tuple[ColumnGroup, ...]:
        return ("spine_measurements",)


class GenericKind(ObjectKind):
    """Any other shape, alone or in a coupled group, which is segmented by its grey values."""

    is_spine = False

    @override
    def create_model(self, inputs: ModelInputs) -> GenericModel:
        return GenericModel(inputs.settings, inputs.prior, inputs.series_model.series)

    @override
    def get_column_groups(self, prior: ShapePrior) -> tuple[ColumnGroup, ...]:
        return ("shape_classes",) if len(prior.class_names) > 1 else ()


SPINE_KIND = SpineKind()
GENERIC_KIND = GenericKind()
_KINDS_BY_NAME = {"spine": SPINE_KIND, "generic": GENERIC_KIND, "group": GENERIC_KIND}


def get_object_kind(prior: ShapePrior) -> ObjectKind:
    """Return the kind of object that `prior` was trained on."""
    return _KINDS_BY_NAME[prior.objects]
