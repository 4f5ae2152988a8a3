"""Giving a logged run to an analyzer, as its watchdog was given it: by step, across all tags."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, repeat

from .._logs.series import Progress, Run, Series
from .._rules.analyzer import Levels, RunAnalyzer
from .._rules.detection import Detection

MAX_ALERTS = 1000
#: A step, the place of a tag or an event, and a value.
_Item = tuple[int, int, float]
_SNAPSHOT, _HAPPENS = 0.0, 1.0


def replay(
    judged: dict[str, Series], run: Run, analyzer: RunAnalyzer, progress: Progress
) -> list[Detection]:
    """Judge the values. Returns the latest `MAX_ALERTS` alerts, with the run's own events."""
    tags = sorted(judged, key=lambda tag: tag not in run.metrics)  # as a callback gives them
    streams: list[Iterable[_Item]] = [
        chain.from_iterable(_blocks(place, judged[tag], progress)) for place, tag in enumerate(tags)
    ]
    if events := dict(enumerate(run.events, len(tags))):
        marks = [(event.step, place, _HAPPENS) for place, event in events.items()]
        marks += [
            (event.first_step, n, _SNAPSHOT)
            for n, event in events.items()
            if event.kind == "rollback"
        ]
        streams.append(sorted(marks))

    alerts: deque[Detection] = deque(maxlen=MAX_ALERTS)
    snapshots: dict[int, Levels] = {}
    observe, tag_count = analyzer.observe, len(tags)
    for step, place, value in streams[0] if len(streams) == 1 else heapq.merge(*streams):
        if place < tag_count:
            if (detection := observe(tags[place], step, value)) and not detection.is_muted:
                alerts.append(analyzer.trace(detection))
        elif value == _SNAPSHOT:
            snapshots[place] = analyzer.levels() if events[place].count else {}
        else:
            event = events[place]
            analyzer.observe_event(event)
            if event.kind == "rollback" and event.first_step == event.step:  # it went nowhere
                analyzer.accept_level(event.onset)
                event = replace(event, kind="recovered")
            elif event.kind == "rollback":
                analyzer.roll_back(snapshots.pop(place, {}))
                # It stopped nothing, and the rollback's own text tells of it.
                alerts = deque(
                    (alert for alert in alerts if alert.kind != "stopped"), maxlen=MAX_ALERTS
                )
            alerts.extend([event] if event.message else [])
    return list(alerts)


def _blocks(place: int, series: Series, progress: Progress) -> Iterator[Iterator[_Item]]:
    for steps, values in series.blocks():
        yield zip(steps, repeat(place), values)
        progress(len(steps))
