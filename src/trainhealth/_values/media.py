"""Images, video and audio. A bad element becomes a black pixel or silence, and is counted.

Encoding is torch's where it works, so that healthy input gives the same bytes.
"""

import io
import wave
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import summary as encoders
from torch.utils.tensorboard._utils import convert_to_HWC, figure_to_image

from .._events.sanitize import ValueCounts, count_values, storable, storable_along
from .._text import encodable, quoted
from .tensors import Unusable, real_array

#: A `Summary`, or None if nothing is left to show, and the counts of what it was made from.
Encoded: TypeAlias = tuple[Any, ValueCounts]


def nonempty_array(value: object) -> NDArray[Any]:
    array = real_array(value)
    if not array.size:
        raise Unusable("it is empty")
    return array


def blackened(array: NDArray[Any], channel_axis: int = -1) -> NDArray[Any]:
    """Set pixels with a bad channel to black, and clip the other floats to [0, 1]."""
    if array.dtype.kind != "f":
        return array
    good = storable(array).all(channel_axis if channel_axis >= 0 else (), keepdims=True)
    return np.where(good, array, 0).clip(0, 1)


def image(tag: str, value: object, layout: str) -> Encoded:
    array = nonempty_array(value)
    layout = layout.upper()
    if isinstance(value, list | tuple) and array.ndim == len(layout) + 1:
        layout = "N" + layout  # tensorboardX takes a list of images in the layout of one
    _require_layout(array, layout)
    return encoders.image(tag, _picture(array, layout), dataformats="HWC"), count_values(array)


def _picture(array: NDArray[Any], layout: str) -> NDArray[Any]:
    """One image as height, width and channels. A batch becomes a grid."""
    pixels = blackened(array, layout.find("C"))
    if len(layout) == 4 and pixels.shape[channels := layout.find("C")] == 4:
        # torch's grid takes no alpha channel, though tensorboardX's does.
        colors, alpha = (convert_to_HWC(part, layout) for part in np.split(pixels, [3], channels))
        return np.dstack([colors, alpha[..., 0]])
    return np.asarray(convert_to_HWC(pixels, layout))


def image_with_boxes(
    tag: str, value: object, box_tensor: object, rescale: float, layout: str, labels: Any
) -> Encoded:
    array, boxes = nonempty_array(value), real_array(box_tensor)
    _require_layout(array, layout)
    boxes = boxes if boxes.size else boxes.reshape(0, 4)
    if boxes.ndim != 2 or boxes.shape[1] < 4:
        raise Unusable(f"its boxes have shape {boxes.shape}, not (N, 4)")
    good = storable_along(boxes, 1)
    labels = [labels] if isinstance(labels, str) else labels
    labelled = labels is not None and len(labels) == len(boxes)
    summary = encoders.image_boxes(
        tag,
        _picture(array, layout.upper()),
        boxes[good].astype(np.float64).clip(-1e6, 1e6),  # Pillow walks a line pixel by pixel
        rescale=rescale,
        dataformats="HWC",
        labels=[labels[index] for index in np.flatnonzero(good)] if labelled else None,
    )
    return summary, count_values(array, boxes)


def figure(tag: str, figures: Any, close: bool) -> Encoded:
    layout = "NCHW" if isinstance(figures, list) else "CHW"
    return image(tag, figure_to_image(figures, close), layout)


def video(tag: str, value: object, fps: float, layout: str) -> Encoded:
    """Encode clips as a GIF with Pillow, since torch's encoder needs moviepy before 2.0."""
    array = nonempty_array(value)
    _require_layout(array, layout)
    if sorted(layout.upper()) != sorted("NTCHW") or not fps > 0:
        raise Unusable("a video needs the axes N, T, C, H and W, and a positive fps")
    clips = blackened(array.transpose([layout.upper().index(axis) for axis in "NTCHW"]), 2)
    if clips.dtype != np.uint8:
        clips = (clips.astype(np.float32) * 255).clip(0, 255).astype(np.uint8)
    grid = _tiled(clips)
    _, height, width, channels = grid.shape
    first, *rest = map(Image.fromarray, grid[..., 0] if channels == 1 else grid)
    gif = io.BytesIO()
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
    encoded = Summary.Image(
        height=height, width=width, colorspace=channels, encoded_image_string=gif.getvalue()
    )
    return Summary(value=[Summary.Value(tag=tag, image=encoded)]), count_values(array)


def _tiled(clips: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Lay NTCHW clips out as THWC frames, on the grid that torch's writer uses.

    torch 2.6's own function for this fails under numpy 2.5.
    """
    count, frames, channels, height, width = clips.shape
    rows = 2 ** ((count.bit_length() - 1) // 2)
    cells = np.zeros((1 << (count - 1).bit_length(), *clips.shape[1:]), np.uint8)
    cells[:count] = clips
    grid = cells.reshape(rows, -1, frames, channels, height, width).transpose(2, 0, 4, 1, 5, 3)
    return grid.reshape(frames, rows * height, -1, channels)


def audio(
    tag: str, value: object, sample_rate: int, warn_once: Callable[[str, str], None]
) -> Encoded:
    """Encode 16-bit WAV: mono, or stereo from the shape (samples, 2) as in tensorboardX."""
    array = nonempty_array(value)
    samples = np.atleast_1d(array.squeeze())
    if samples.ndim != 1 and samples.shape[1:] != (2,):
        raise Unusable("audio needs the shape (samples,) or (samples, 2)")
    # In float16, full scale would round up to 32768 and wrap around.
    samples = samples.astype(np.promote_types(samples.dtype, np.float32))
    samples = np.where(storable(samples), samples, 0)
    if (peak := np.abs(samples).max()) > 1:
        warn_once("audio", f"The audio {quoted(tag)} reaches {peak:g}, and is clipped to [-1, 1].")
    levels = samples.clip(-1, 1) * 32767
    wav = io.BytesIO()
    with wave.open(wav, "wb") as file:
        file.setparams((samples.ndim, 2, sample_rate, len(samples), "NONE", "not compressed"))
        file.writeframes(levels.astype("<i2").tobytes())
    encoded = Summary.Audio(
        sample_rate=sample_rate,
        num_channels=samples.ndim,
        length_frames=len(samples),
        encoded_audio_string=wav.getvalue(),
        content_type="audio/wav",
    )
    return Summary(value=[Summary.Value(tag=tag, audio=encoded)]), count_values(array)


def _require_layout(array: NDArray[Any], layout: str) -> None:
    if array.ndim != len(layout):
        raise Unusable(f"its shape does not fit dataformats={layout!r}")


# The projector reads tab-separated lines and knows no quoting.
_SEPARATORS = str.maketrans({"\t": "\\t", "\n": "\\n", "\r": "\\r"})


class Embedding(NamedTuple):
    """Points for the projector. A row with a bad element is dropped with its label and image."""

    matrix: NDArray[Any]
    labels: list[Any] | None
    images: torch.Tensor | None
    header: list[str] | None


def embedding(
    mat: object, labels: Any, images: object, header: Any
) -> tuple[Embedding, ValueCounts]:
    matrix = nonempty_array(mat)
    if matrix.ndim != 2:
        raise Unusable("an embedding needs the shape (points, dimensions)")
    rows = np.flatnonzero(storable_along(matrix, 1))
    pixels = None if images is None else nonempty_array(images)
    for name, part in (("labels", labels), ("images", pixels)):
        if part is not None and len(part) != len(matrix):
            raise Unusable(f"it has {len(part)} {name} for {len(matrix)} points")
    if labels is not None:
        every = list(labels)
        labels = [_cells(every[row]) if header else _label(every[row]) for row in rows]
    sprites = None if pixels is None else torch.from_numpy(blackened(pixels[rows], 1))
    value_counts = count_values(matrix) if pixels is None else count_values(matrix, pixels)
    header = _cells(header) if header else None
    return Embedding(matrix[rows], labels, sprites, header), value_counts


def _label(value: object) -> str:
    return encodable(str(value)).translate(_SEPARATORS)


def _cells(row: Any) -> list[str]:
    return [_label(cell) for cell in row]
