"""Text formats. `table` is the reading that they share."""

from tracemerge.readers.text import intervals, kokkos, meter, nvidia_smi, omnistat

READERS = (omnistat, kokkos, nvidia_smi, intervals, meter)  # the last two take what no specific reader claims
