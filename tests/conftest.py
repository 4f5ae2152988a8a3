import gc
import logging
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

# The tests run side by side on few cores, and so do the processes that they start.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each collection would go through all that the frameworks have made


@pytest.fixture(autouse=True)
def no_late_alerts():
    """A dead model that a test leaves behind would alert in whichever test collects it."""
    yield
    for check in getattr(sys.modules.get("trainhealth._guard.final_check"), "_checks", ()):
        check.is_done = True


@pytest.fixture
def device(monkeypatch):
    """Make every CPU tensor behave like a GPU's: see `SlowDevice`."""
    from support.device import SlowDevice
    from trainhealth._values import transfer

    slow = SlowDevice()
    monkeypatch.setitem(transfer.TRANSPORTS, "cpu", slow)
    yield slow
    slow.run()


@pytest.fixture
def logged(caplog):
    """A function that returns the warnings and errors that trainhealth has logged so far."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name == "trainhealth" and record.levelno >= logging.WARNING
    ]


@pytest.fixture(scope="session")
def bucket():
    """The URL of a bucket on an S3-compatible server on loopback."""
    from support.s3 import s3_bucket

    with s3_bucket() as url:
        yield url
