import pytest

from support.disk import FaultyDisk
from trainhealth._events import files


@pytest.fixture
def disk(monkeypatch):
    faulty = FaultyDisk()
    monkeypatch.setattr(files, "os", faulty)
    yield faulty
    faulty.responsive.set()
