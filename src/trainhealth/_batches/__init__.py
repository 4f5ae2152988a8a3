"""Batches: their structure, the samples that went into them, and loading those again."""
