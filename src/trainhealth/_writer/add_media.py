"""`SummaryWriter`'s methods for media and tables. Each copies its value to the host immediately."""

from functools import partial
from typing import Any

from torch.utils.tensorboard import summary as encoders

from .._events.sanitize import ONE
from .._text import encodable
from .._values import media, summaries
from .._values.media import Encoded, embedding
from .._values.tensors import Unusable, eager
from .intake import Intake


class MediaMethods(Intake):
    @eager
    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        """Log an image. A pixel with a bad channel is black, and floats are clipped to [0, 1]."""
        build = partial(media.image, value=img_tensor, layout=dataformats)
        self._add_summary(tag, img_tensor, global_step, walltime, build)

    @eager
    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        """Log a batch or a list of images as one grid. A pixel with a bad channel is black."""
        build = partial(media.image, value=img_tensor, layout=dataformats)
        self._add_summary(tag, img_tensor, global_step, walltime, build)

    @eager
    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        rescale: Any = 1,
        dataformats: Any = "CHW",
        labels: Any = None,
    ) -> None:
        """Log an image with boxes drawn on it. A bad box is dropped with its label."""
        if isinstance(rescale, str):  # tensorboardX has no `rescale` in this position
            labels = labels if isinstance(dataformats, str) else dataformats
            rescale, dataformats = 1, rescale

        def build(tag: str) -> Encoded:
            return media.image_with_boxes(tag, img_tensor, box_tensor, rescale, dataformats, labels)

        self._add_summary(tag, img_tensor, global_step, walltime, build)

    @eager
    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: Any = None,
        fps: float = 4,
        walltime: float | None = None,
        *,
        dataformats: str = "NTCHW",
    ) -> None:
        """Log a batch of clips as one GIF, without moviepy. A pixel with a bad channel is black."""
        build = partial(media.video, value=vid_tensor, fps=fps, layout=dataformats)
        self._add_summary(tag, vid_tensor, global_step, walltime, build)

    @eager
    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: Any = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        """Log mono or `(samples, 2)` stereo audio, clipped to [-1, 1]. A bad sample is silent."""
        warn = self._recorder.thread.buffer.warn_once
        build = partial(media.audio, value=snd_tensor, sample_rate=sample_rate, warn_once=warn)
        self._add_summary(tag, snd_tensor, global_step, walltime, build)

    @eager
    def add_text(
        self, tag: str, text_string: str, global_step: Any = None, walltime: float | None = None
    ) -> None:
        """Log a text, which TensorBoard renders as Markdown."""

        def build(tag: str) -> Encoded:
            if not isinstance(text_string, str):
                raise Unusable("it is not a string")
            return encoders.text(tag, encodable(text_string)), ONE

        self._add_summary(tag, text_string, global_step, walltime, build)

    @eager
    def add_tensor(
        self, tag: str, tensor: Any, global_step: Any = None, walltime: float | None = None
    ) -> None:
        """Log a tensor. Bad elements are dropped, and the rest is then flattened."""
        self._add_summary(
            tag, tensor, global_step, walltime, partial(summaries.tensor, value=tensor)
        )

    @eager
    def add_pr_curve(
        self,
        tag: str,
        labels: Any,
        predictions: Any,
        global_step: Any = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Log a precision-recall curve. A bad prediction is dropped with its label and weight."""

        def build(tag: str) -> Encoded:
            return summaries.pr_curve(tag, labels, predictions, num_thresholds, weights)

        self._add_summary(tag, predictions, global_step, walltime, build)

    @eager
    def add_pr_curve_raw(
        self,
        tag: str,
        true_positive_counts: Any,
        false_positive_counts: Any,
        true_negative_counts: Any,
        false_negative_counts: Any,
        precision: Any,
        recall: Any,
        global_step: Any = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Log a computed precision-recall curve. A bad threshold repeats its neighbour."""
        positives = (true_positive_counts, false_positive_counts)
        rows = (*positives, true_negative_counts, false_negative_counts, precision, recall)
        build = partial(summaries.pr_curve_raw, rows=rows, thresholds=num_thresholds)
        self._add_summary(tag, precision, global_step, walltime, build)

    @eager
    def add_mesh(
        self,
        tag: str,
        vertices: Any,
        colors: Any = None,
        faces: Any = None,
        config_dict: Any = None,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Log meshes or point clouds.

        A bad vertex is dropped with its colour and its faces. A bad colour is black.
        """

        def build(tag: str) -> Encoded:
            return summaries.mesh(tag, vertices, colors, faces, config_dict)

        self._add_summary(tag, vertices, global_step, walltime, build)

    @eager
    def add_embedding(
        self,
        mat: Any,
        metadata: Any = None,
        label_img: Any = None,
        global_step: Any = None,
        tag: str = "default",
        metadata_header: Any = None,
    ) -> None:
        """Log points for the projector. A bad point is dropped with its label and its image.

        The files are written on the caller's thread. If that fails, the value counts as `invalid`.
        """

        def build(tag: str) -> Encoded:
            points, value_counts = embedding(mat, metadata, label_img, metadata_header)
            if self._recorder.destination.enabled and len(points.matrix):
                step, _ = self._stamp(global_step, None)
                self._projector.save(self._recorder.destination, tag, step, points)
            return None, value_counts

        self._add_summary(tag, mat, global_step, None, build)
