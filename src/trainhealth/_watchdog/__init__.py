"""The watchdog: `_rules` applied to a live run, across threads, devices and ranks."""
