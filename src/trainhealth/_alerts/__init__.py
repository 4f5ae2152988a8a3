"""Alerts, and their way to people. Nothing here imports torch."""
