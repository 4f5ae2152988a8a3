import pytest

from support.cli import only_run
from support.verdicts import Outcome
from trainhealth import SummaryWriter, TrainingHealthError, Watchdog
from trainhealth._watchdog.watchdog import core_of


@pytest.fixture
def train(tmp_path):
    """Takes each tag's values. None is a step at which it is not logged."""

    def run(series, **options):
        alerts, error = [], None
        watchdog = Watchdog(alerts=[alerts.append], **options)
        with SummaryWriter(tmp_path, watchdog=watchdog) as writer:
            try:
                for step in range(max(map(len, series.values()))):
                    for tag, values in series.items():
                        if step < len(values) and values[step] is not None:
                            writer.add_scalar(tag, values[step], step)
            except TrainingHealthError as stop:
                error = stop
            live = core_of(watchdog).summary()
        report = only_run(tmp_path)
        assert (report["verdict"], report["cause"]) == (live.health, live.cause)
        return Outcome(alerts, error, report)

    return run
