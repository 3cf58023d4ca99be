"""What bounds mean, wherever they are made or shown."""

Z95 = 1.96
FLOOR = 0.01  # what the model leaves out is worth at least this, as a fraction; judgement
RESOLVED = 0.10  # the widest half-width of a resolved figure; judgement
