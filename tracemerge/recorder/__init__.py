"""Read sensors while a program runs. Nothing heavy is loaded until sampling has ended.

A `session` takes a name for the recording (`naming`), which the ranks of one host share (`rank_locks`). Its `sampler`
polls the `sensors` that `selection` leaves, and appends to a journal, while `program` runs the user's program and that
leaves its `markers`. `live` follows a journal as it grows, and `summary` sums it up at the end.
"""
