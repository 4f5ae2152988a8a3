"""Turning what the user logged into plain numbers, on the host or by way of a device."""
