"""A stand-in for a GPU's queue, so that tests on the CPU drive the code for late values."""

from collections import deque

import torch


class SlowDevice:
    """While it is installed, a CPU tensor's copy lands only when the device is told to `run`.

    A caller that waits makes the device finish one copy at a time, and `waits` counts those.
    """

    def __init__(self):
        self.queue = deque()
        self.waits = 0
        self.error = None

    def allocate(self, shape, dtype):
        return torch.empty(shape, dtype=dtype)

    def check_usable(self):
        pass

    def send(self, source, slot):
        self.queue.append((source.clone(), slot))
        return self._idle

    def run(self, copies=None):
        for _ in range(len(self.queue) if copies is None else copies):
            source, slot = self.queue.popleft()
            slot.copy_(source)

    def _idle(self):
        if self.error:
            raise self.error
        self.waits += 1
        self.run(min(1, len(self.queue)))
        return not self.queue
