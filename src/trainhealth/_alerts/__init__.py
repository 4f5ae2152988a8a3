"""Alerts, and their delivery to sinks and webhooks. Nothing here imports torch."""
