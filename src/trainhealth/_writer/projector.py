"""Writing the embedding projector's files beside the events, on the caller's thread."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import text_format
from tensorboard.compat import tf
from tensorboard.plugins.projector.projector_config_pb2 import ProjectorConfig
from torch.utils.tensorboard import _embedding as files

from .._events.destination import Destination, run_name
from .._fs import replacing
from .._values.media import Embedding

_TAG_AS_NAME = str.maketrans({"%": "%25", "/": "%2f", "\\": "%5c"})


class Projector:
    """Saves embeddings, and the configuration that lists all of them."""

    def __init__(self, entries: Mapping[str, Any] | None = None) -> None:
        self._entries = dict(entries or {})

    @property
    def entries(self) -> dict[str, Any]:
        """TensorBoard's `EmbeddingInfo` for each folder."""
        return dict(self._entries)

    def save(self, destination: Destination, tag: str, step: int, embedding: Embedding) -> None:
        matrix, labels, images, header = embedding
        folder = f"{step:05}/{run_name(tag.translate(_TAG_AS_NAME))}"
        directory = destination.directory(folder)
        tf.io.gfile.makedirs(directory)
        if labels is not None:
            files.make_tsv(labels, directory, header)
        if images is not None:
            files.make_sprite(images, directory)
        files.make_mat(matrix, directory)
        self._entries[folder] = files.get_embedding_info(labels, images, folder, step, tag)
        config = ProjectorConfig(embeddings=self._entries.values())
        # It lists the earlier embeddings too, so a full disk must not leave it cut short.
        with replacing(destination.directory("projector_config.pbtxt")) as file:
            file.write(text_format.MessageToString(config).encode())
