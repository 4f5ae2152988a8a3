"""A writer that pickles its own attributes. A released pickle names this class."""

from trainhealth import SummaryWriter


class OwnStateWriter(SummaryWriter):
    def __getstate__(self):
        return super().__getstate__()
