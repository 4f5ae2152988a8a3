import pytest

from trainhealth import SummaryWriter


@pytest.fixture
def writer(tmp_path):
    with SummaryWriter(tmp_path, history="*") as opened:
        yield opened
