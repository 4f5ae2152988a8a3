"""Tags as TensorBoard needs them: valid text, and one kind of chart for each."""

from collections.abc import Callable

from .._text import encodable, quoted
from .ledger import MAX_TAGS


def tag_text(tag: object) -> str:
    if isinstance(tag, bytes):
        return tag.decode(errors="backslashreplace")
    # `str.__str__` gives the value of a string enum, as protobuf does.
    return encodable(str.__str__(tag) if isinstance(tag, str) else str(tag))


class Charts:
    """A tag that holds two kinds of summary breaks both charts, so the second kind gets its own."""

    def __init__(self, warn_once: Callable[[str, str], None]) -> None:
        self._kinds: dict[str, str] = {}
        self._warn_once = warn_once

    def claim(self, tag: str, kind: str) -> str:
        """The tag under which to write a summary for the plugin `kind`."""
        owner = self._kinds.get(tag)
        if owner is None and len(self._kinds) < MAX_TAGS:
            self._kinds[tag] = kind
        if owner is None or owner == kind:
            return tag
        renamed = self.claim(f"{tag}/{kind}", kind)
        self._warn_once(
            "charts",
            f"{quoted(tag)} already holds {owner}, so its {kind} are written as {quoted(renamed)}. "
            "Other tags that are used for two kinds of summary are treated alike.",
        )
        return renamed
