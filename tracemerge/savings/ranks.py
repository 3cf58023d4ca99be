"""The processes of a job, which wait for one another, so that the slowest sets the time of all."""

import numpy as np

from tracemerge.model.columns.intervals import overlap_groups
from tracemerge.model.columns.tables import Floats
from tracemerge.savings.program import Program

WAITS_FOR_RANKS = r"(?:^|\n)(?:P?MPI_|c10d::|gloo:)"  # ranges in which the host may be waiting for other processes


class Ranks:
    """How the sampled processes wait for one another, and how they stand for those that were not sampled."""

    def __init__(self, program: Program, time_s: Floats) -> None:
        """`time_s` is each sampled process's time for one step, or else for the run."""
        self._program, sampled, everyone = program, program.processes, program.result.processes
        self._communicates = program.among("family", "communication")

        def by_process(values: Floats) -> Floats:
            return np.bincount(program.process, values * program.weight)

        spinning_s = by_process(program.work_s * self._communicates)
        waiting_s = spinning_s + by_process(program.queue.traced.host_s * program.inside(WAITS_FOR_RANKS))
        self._waiting_s, self._coupled = waiting_s, bool(waiting_s.any())
        spinning_j = by_process(program.events.excess_j.to_numpy() * self._communicates)
        self.waiting_w = sampled.idle_w.to_numpy() + spinning_j / np.maximum(waiting_s, 1e-30)

        # Processes that run one after another, as with `record --repeat`, are cohorts whose times add.
        cohort = overlap_groups(sampled.start_ns.to_numpy(), sampled.end_ns.to_numpy())
        self._cohorts = [np.flatnonzero(cohort == number) for number in np.unique(cohort)]
        self._own_s = time_s - waiting_s
        working = everyone[everyone.energy_j > 0]
        sampled_j = working.merge(sampled[["host", "pid"]]).energy_j.sum()
        # The factor from the sampled processes' energy to the whole job's.
        self.energy_scale = float(working.energy_j.sum() / sampled_j) if sampled_j else 1.0
        self._all_seen = len(working) == len(sampled) > 1
        in_turn = len(self._cohorts) == len(sampled) > 1
        self._time_scale = self.energy_scale if in_turn else 1.0
        slow = program.result.waiting[program.result.waiting.is_straggler]
        is_unseen = len(slow) and not len(slow.merge(sampled[["host", "pid"]]))
        self._unseen_slower_by = float(slow.slower_by.max()) if is_unseen else 0.0

    def job_change(self, change_s: Floats, rule: str) -> tuple[float, float]:
        """Turn each process's change of time into the job's. Also give the change in the energy of their waiting.

        By the rule `slack`, the process with the most work of its own sets the time. By `least` or `most`, all get the
        least or the greatest of the changes.
        """
        total_s = waiting_j = 0.0
        for members in self._cohorts:
            own_s, changes = self._own_s[members], change_s[members]
            by_rule = {"slack": (own_s + changes).max() - own_s.max(), "least": changes.min(), "most": changes.max()}
            total_s += by_rule[rule]
            if self._coupled or rule != "slack":  # a trace need not show that they wait
                waiting_j += self.waiting_w[members] @ (by_rule[rule] - changes)
        return float(total_s * self._time_scale), float(waiting_j)

    def withheld_j(self, time_factor: Floats | float, change_s: float) -> float:
        """Give the joules that a change of time may fail to bring, because it goes to waiting for another rank.

        That rank may be one that was not sampled. And communication itself lasts until the last rank has joined it.
        """
        changes_communication = np.any((np.asarray(time_factor) != 1) & self._communicates)
        if self._all_seen and not changes_communication:
            return 0
        withheld_s = np.minimum(abs(change_s), self._waiting_s)
        return float(-np.sign(change_s) * withheld_s @ self.waiting_w * self.energy_scale)

    def unseen_straggler_j(self, change_s: float) -> float:
        """Give what a change of time may bring besides, if the changed work takes longer on a rank not sampled."""
        return float(change_s * self._unseen_slower_by * self.waiting_w.sum() * self.energy_scale)
