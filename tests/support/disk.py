"""A real disk with faults that a test can switch on."""

import errno
import math
import os
import threading


class FaultyDisk:
    """Stands in for `os` where event files are written."""

    def __init__(self):
        #: Bytes that still fit. A write that does not fit is cut short, as the kernel does it.
        self.room = math.inf
        self.code = errno.ENOSPC
        #: Writes hang while this is clear.
        self.responsive = threading.Event()
        self.responsive.set()

    def __getattr__(self, name):
        return getattr(os, name)

    def write(self, descriptor, data):
        self.responsive.wait()
        if not self.room:
            raise OSError(self.code, os.strerror(self.code))
        written = os.write(descriptor, data[: min(len(data), self.room)])
        self.room = max(0, self.room - written)
        return written
