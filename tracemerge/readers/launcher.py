"""What a job launcher tells a process through its environment."""

from collections.abc import Callable

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")


def rank(variable: Callable[[str], str | None]) -> int | None:
    return next((int(value) for name in _RANK_VARIABLES if (value := variable(name)) and value.isdecimal()), None)
