"""What `trainhealth run` does inside each process of a script that knows nothing of us.

`start` sets the import hooks, which apply `patches` to torch and the frameworks. The patches tell
`loops` what a plain loop does. `placement` finds the `models`, and has each guarded, or only
watched by `losses`. `job` gives each run its watchdog and folder, and says what happened.
"""
