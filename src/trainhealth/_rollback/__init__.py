"""Going back to earlier weights when a run has been damaged."""
