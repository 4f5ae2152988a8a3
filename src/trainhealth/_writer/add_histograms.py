"""`SummaryWriter`'s methods for histograms."""

from functools import partial
from typing import Any

import torch

from .._muting import is_muted
from .._values import summaries
from .._values.histogram import DEFAULT_BINS, queue_histograms, read_histogram
from .._values.tensors import Unusable, eager, weights_and_gradients
from .encoder import tag_text
from .intake import Intake


class HistogramMethods(Intake):
    default_bins: list[float] = DEFAULT_BINS

    @eager
    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        """Log the histogram of the finite elements. The default bins never wait for a GPU.

        With the default bins, elements beyond ±1e20 go into outer buckets. Elements outside your
        own edges are left out, as in torch. Bins that cannot be made for the data are replaced by
        the default ones, and more than a million are refused.

        Buckets, minimum and maximum are exact. On a GPU the two sums, which TensorBoard does not
        draw, may have float32's precision, and are estimated if they overflow it.
        """
        if is_muted():
            return
        tag = tag_text(tag)
        if isinstance(bins, str) and bins == "tensorflow":
            bins = self.default_bins
        try:
            step, seconds = self._stamp(global_step, walltime)
            reading = read_histogram(values, None if bins is DEFAULT_BINS else bins, max_bins)
        except Exception as error:
            self._refuse(tag, values, global_step, error)
        else:
            self._recorder.histogram(tag, reading, step, seconds)

    @eager
    def add_model_histograms(self, model: torch.nn.Module, global_step: Any) -> None:
        """Log histograms `weights/<name>` of all parameters, and `gradients/<name>` where present.

        Each GPU's results reach the host in one copy, which is not waited for.
        """
        if is_muted():
            return
        tensors = {tag_text(tag): tensor for tag, tensor in weights_and_gradients(model).items()}
        try:
            step, seconds = self._stamp(global_step, None)
        except Unusable as error:
            self._refuse("weights", model, global_step, error)
            return
        queued = queue_histograms(tensors)
        for tag, tensor in tensors.items():
            try:
                reading = queued.get(tag) or read_histogram(tensor)
            except Exception as error:
                self._refuse(tag, tensor, step, error)
            else:
                self._recorder.histogram(tag, reading, step, seconds)

    @eager
    def add_histogram_raw(
        self,
        tag: str,
        min: Any,
        max: Any,
        num: Any,
        sum: Any,
        sum_squares: Any,
        bucket_limits: Any,
        bucket_counts: Any,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Log a computed histogram. Bad buckets are dropped, and bad statistics estimated."""
        statistics = (min, max, num, sum, sum_squares)
        build = partial(
            summaries.histogram_raw,
            statistics=statistics,
            limits=bucket_limits,
            counts=bucket_counts,
        )
        self._add_summary(tag, bucket_counts, global_step, walltime, build)
