"""The rules for a model's layers: faults that keep layers from learning, and runaways."""

from .detection import Detection
from .layer_faults import FaultDetector
from .layer_figures import ModelFigures
from .layer_runaway import RunawayDetector


class LayerAnalyzer:
    """Turns layers' figures into detections of the kind "layer", tagged with its name.

    One with a message is an alert. One without only says that a layer runs away, or has settled.
    """

    def __init__(self) -> None:
        self._faults = FaultDetector()
        self._runaways = RunawayDetector()

    @property
    def wants_confirmation(self) -> bool:
        """Whether a layer has just begun to look as if it ran away."""
        return self._runaways.wants_confirmation

    def observe(self, figures: ModelFigures) -> list[Detection]:
        return self._faults.observe(figures) + self._runaways.observe(figures)

    def forget(self) -> None:
        """Drop the layers' history after a load. No fault is reported twice."""
        self._faults.forget()
        self._runaways = RunawayDetector()
