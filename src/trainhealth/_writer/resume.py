"""Finding the counters of a branch that a resume abandons.

TensorBoard's Rust loader forgets a tag's later points only when that tag is logged again. A counter
is logged only when it grows, so the dead branch's would go on looking current.
"""

from tensorboard.compat.proto.event_pb2 import Event

from .._counts import COUNTER_PREFIX, Kind, parse_counter_tag
from .._events.files import existing_files
from .._events.read import payloads


def abandoned_counters(directory: str, purge_step: int) -> dict[tuple[str, Kind], float]:
    """The counters with a point at `purge_step` or later, and what each was just before."""
    marker = COUNTER_PREFIX.encode()
    before: dict[tuple[str, Kind], float] = {}
    abandoned = []
    for file in existing_files(directory):
        for event in map(Event.FromString, (data for data in payloads(file) if marker in data)):
            for value in event.summary.value:
                if counter := parse_counter_tag(value.tag):
                    if event.step < purge_step:
                        before[counter] = value.simple_value
                    else:
                        abandoned.append(counter)
    return {counter: before.get(counter, 0.0) for counter in abandoned}
