"""The machinery of `diff`, `compare` and `sweep`, which study several runs.

`find_runs` loads or merges the runs, and `costs` says what each cost. `likeness` checks that they can be compared at
all. Then `difference` tests two sides, or `series` and `optimum` find a sweep's best setting. `sweep` takes a sweep's
runs in the first place, while `sweep_settings` changes the setting between them.
"""
