"""The one logger. It has no handler of its own: unconfigured, Python prints warnings to stderr."""

import logging

log = logging.getLogger("trainhealth")
