"""Every number in the files is finite, and every value is either written or counted."""

import copy
import errno
import math
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from support.device import SlowDevice
from support.disk import FaultyDisk
from support.events import read_events
from trainhealth import SummaryWriter
from trainhealth._events import files
from trainhealth._values import transfer

numbers = st.floats() | st.sampled_from([math.nan, math.inf, -math.inf, 1e39, 1e25, 0.0])
wrappers = st.sampled_from([lambda x: x, np.array, lambda x: torch.tensor(x, dtype=torch.float64)])
unusable = st.sampled_from([None, "x", 1j, [], torch.ones(1, device="meta")])
tags = st.sampled_from("abc")


def kind_of(number):
    if math.isnan(number):
        return "nan"
    if math.isinf(number):
        return "posinf" if number > 0 else "neginf"
    return "good" if torch.tensor(number, dtype=torch.float64).float().isfinite() else "overflow"


class Logging(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.disk, self.device = FaultyDisk(), SlowDevice()
        self.patches = [
            mock.patch.object(files, "os", self.disk),
            mock.patch.dict(transfer.TRANSPORTS, cpu=self.device),
        ]
        for patch in self.patches:
            patch.start()
        self.writer = SummaryWriter(self.root / "run")
        self.given = Counter()
        self.step = 0

    def note(self, tag, values):
        self.given.update((tag, kind_of(number)) for number in values)
        self.step += 1

    @rule(tag=tags, value=numbers, wrap=wrappers)
    def scalar(self, tag, value, wrap):
        self.writer.add_scalar(tag, wrap(value), self.step)
        self.note(tag, [value])

    @rule(value=numbers, wrap=wrappers)
    def group(self, value, wrap):
        self.writer.add_scalars("g", {"k": wrap(value)}, self.step)
        self.note("g/k", [value])

    @rule(
        tag=tags,
        values=st.lists(numbers, min_size=1),
        wrap=wrappers,
        bins=st.sampled_from(["tensorflow", 3]),
    )
    def histogram(self, tag, values, wrap, bins):
        self.writer.add_histogram(tag, wrap(values), self.step, bins)
        self.note(tag, values)

    @rule(tag=tags, value=unusable, method=st.sampled_from(["add_scalar", "add_histogram"]))
    def rubbish(self, tag, value, method):
        getattr(self.writer, method)(tag, value, self.step)
        self.given[tag, "invalid"] += 1
        self.step += 1

    @rule()
    def flush(self):
        self.writer.flush()

    @precondition(lambda self: self.device.queue)
    @rule()
    def device_works(self):
        self.device.run(1)

    @rule(
        room=st.integers(0, 200) | st.just(math.inf),
        code=st.sampled_from([errno.ENOSPC, errno.EIO]),
    )
    def disk_changes(self, room, code):
        self.disk.room, self.disk.code = room, code

    @rule()
    def directory_is_moved_away(self):
        self.disk.room = math.inf
        self.writer.flush()
        if (self.root / "run").exists():
            (self.root / "run").rename(tempfile.mkdtemp(dir=self.root))

    @rule(copied=st.booleans())
    def close_and_go_on(self, copied):
        self.disk.room = math.inf
        self.writer.close()
        self.writer = copy.deepcopy(self.writer) if copied else self.writer

    @invariant()
    def nothing_is_given_up(self):
        assert self.writer.events_lost == 0

    def teardown(self):
        try:
            self.close_and_go_on(copied=False)
            assert self.in_the_files() == self.given
            assert self.in_the_counts() == self.given
        finally:
            for patch in self.patches:
                patch.stop()
            shutil.rmtree(self.root)

    def in_the_counts(self):
        found = Counter()
        for tag, counts in self.writer.counts().items():
            bad = {
                kind: getattr(counts, kind)
                for kind in ("nan", "posinf", "neginf", "overflow", "invalid")
            }
            found.update({(tag, kind): n for kind, n in bad.items()})
            found[tag, "good"] = counts.total - sum(bad.values())
        return found

    def in_the_files(self):
        found = Counter()
        for run in {path.parent for path in self.root.rglob("*tfevents*")}:
            events = read_events(run)
            for value in (value for event in events for value in event.summary.value):
                histo, parts = value.histo, value.tag.split("/")
                stored = [value.simple_value, histo.min, histo.max, histo.sum, histo.sum_squares]
                assert np.isfinite([*stored, *histo.bucket, *histo.bucket_limit]).all()
                assert sum(histo.bucket) == histo.num
                if parts[0] == "nonfinite":
                    key = ("/".join(parts[1:-1]), parts[-1])
                    found[key] = max(found[key], value.simple_value)
                else:
                    found["g/k" if parts[0] == "g" else parts[0], "good"] += histo.num or 1
        return found


TestLogging = Logging.TestCase
TestLogging.settings = settings(max_examples=100, stateful_step_count=30)
