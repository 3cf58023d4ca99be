import numpy as np
import pytest

from tests.support import codes
from tests.support.reading import values
from tests.support.tables import capture
from tracemerge.model.errors import TracemergeError


def log(readings, column="gpu_power_w", times=None):
    rows = zip(times or range(len(readings)), readings, strict=True)
    return capture(f"time_s,{column}\n" + "".join(f"{t},{v}\n" for t, v in rows), sensor="gpu")


def test_missing_negative_and_unsupported_values_are_never_numbers():
    found = log([90, "N/A", -1, 65535, 2**32 - 1, 95])
    assert values(found) == [90, 95]
    assert "4 of 6" in found.warnings[0].message


def test_a_wrong_unit_is_noticed():
    assert codes(log([250, 251], "gpu_power_mw")) == ["implausible_power"]
    with pytest.raises(TracemergeError, match="--power-unit"):
        log([250_000, 251_000])


@pytest.mark.parametrize("column", ["gpu_power_w", "gpu_energy_j"])
def test_a_frozen_sensor_is_reported(column):
    assert codes(log([90.5] * 30, column)) == ["frozen_sensor"]


def test_a_counter_that_steps_back_has_not_wrapped():
    found = log([1000, 1100, 1099, 1300, 0, 1500], "gpu_energy_j")
    assert (values(found), codes(found)) == ([1000, 1100, 1300, 1500], ["counter_step"])


def test_a_counter_that_wraps_gives_no_negative_or_huge_energy():
    found = log([261_800, 261_900, 262_000, 30, 130, 230], "gpu_energy_j")
    assert (np.diff(values(found)).tolist(), codes(found)) == ([100] * 5, ["counter_reset"])


@pytest.mark.parametrize("seed", range(10))
def test_counters_with_faults_anywhere_keep_their_total(seed):
    random = np.random.default_rng(seed)
    joules = 5000.0 + 100 * np.arange(80)
    restart, stumble = random.integers(5, 35), random.integers(45, 75)
    joules[restart:] -= joules[restart] - 7
    joules[stumble] = joules[stumble - 1] - 1
    assert np.ptp(values(log(joules, "gpu_energy_j"))) == pytest.approx(7900)


def test_rows_out_of_order_or_repeated_are_sorted():
    times = [*range(10, 20), *range(10)]
    assert values(log([100 + t for t in times], times=times)) == list(range(100, 120))
    assert len(values(log([100 + t for t in times] * 2, times=sorted(times) * 2))) == 40


def test_two_runs_in_one_file_are_not_shuffled_together():
    with pytest.raises(TracemergeError, match="go back by 19 s"):
        log(range(100, 140), times=[*range(20)] * 2)
