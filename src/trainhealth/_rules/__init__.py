"""What happened to a run. Pure rules: no torch, no threads and no devices."""
