"""Event files, read back by TensorBoard's own reader."""

from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader


def event_files(directory):
    return sorted(Path(directory).glob("*tfevents*"))


def read_events(directory):
    """Every event of one run, in the order in which TensorBoard reads them."""
    return [e for path in event_files(directory) for e in LegacyEventFileLoader(str(path)).Load()]


def read_values(directory):
    """`{tag: [(step, Summary.Value), ...]}`."""
    found = {}
    for event in read_events(directory):
        for value in event.summary.value:
            found.setdefault(value.tag, []).append((event.step, value))
    return found


def _read(directory, pick):
    picked = {
        tag: [(step, it) for step, value in values if (it := pick(value)) is not None]
        for tag, values in read_values(directory).items()
    }
    return {tag: points for tag, points in picked.items() if points}


def read_scalars(directory):
    """`{tag: [(step, number), ...]}`."""

    def number(value):
        if value.HasField("simple_value"):
            return value.simple_value
        if value.metadata.plugin_data.plugin_name == "scalars":
            return (value.tensor.float_val or value.tensor.double_val)[0]
        return None

    return _read(directory, number)


def read_histograms(directory):
    """`{tag: [(step, HistogramProto), ...]}`."""
    return _read(directory, lambda value: value.histo if value.HasField("histo") else None)


def read_texts(directory):
    """`{tag: [(step, text), ...]}`."""

    def text(value):
        is_text = value.metadata.plugin_data.plugin_name == "text"
        return value.tensor.string_val[0].decode() if is_text else None

    return _read(directory, text)
