"""The Lightning integration."""
