"""Judging losses. `judge` and the rules under it are pure, and import no torch."""
