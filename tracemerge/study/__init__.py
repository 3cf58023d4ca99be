"""The machinery of `diff`, `compare`, `sweep` and `measure`, which study several runs.

`find_runs` loads or merges the runs. `costs` says what each cost, and `breakdown` where. `soundness` checks each run,
and `likeness` that they can be compared at all. Then `difference` tests two sides with the statistics of `changes`,
`explain` says where they differ, and `gate` judges that. Or `series`, `optimum` and `best_parts` find a sweep's best
settings. `sweep` takes a sweep's runs in the first place, while `sweep_settings` changes the setting between them.
For `measure`, `turns` loops the functions and `paired` compares them.
"""
