"""What recording costs, and whether its total is right. Needs an NVIDIA GPU and nvcc; Zeus is compared if installed.

python benchmarks/recorder.py [start] [cost] [slowdown] [energy] [OPTIONS]
"""

import argparse
import importlib.util
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pynvml
from scipy import stats

import tracemerge

RECORD = [sys.executable, "-m", "tracemerge", "record"]
ZEUS = "import time; from zeus.monitor import PowerMonitor; m = PowerMonitor([0]); print(flush=True); time.sleep(1e6)"
MONITORS = {
    "tracemerge": [*RECORD, "--device", "0"],
    "nvidia-smi -lms 20": ["nvidia-smi", "-i", "0", "--query-gpu=timestamp,power.draw", "--format=csv", "-lms", "20"],
    **({"Zeus PowerMonitor": [sys.executable, "-c", ZEUS]} if importlib.util.find_spec("zeus") else {}),
}


@contextmanager
def monitor(command):
    """Yields the process group, once the monitor has printed something and had time to settle."""
    with tempfile.TemporaryFile() as log:
        errors = subprocess.DEVNULL if ZEUS in command else log
        process = subprocess.Popen(command, stdout=log, stderr=errors, start_new_session=True)
        try:
            while not os.fstat(log.fileno()).st_size and process.poll() is None:
                time.sleep(0.1)
            time.sleep(6 if ZEUS in command else 0.5)  # its workers import it all again
            assert process.poll() is None, f"{command} ended"
            yield process.pid
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def usage(group):
    """The CPU seconds and resident megabytes of a process group."""
    seconds = megabytes = 0
    for process in Path("/proc").glob("[0-9]*"):
        try:
            fields = (process / "stat").read_text().rpartition(")")[2].split()
            pages = int((process / "statm").read_text().split()[1])
        except OSError:
            continue
        if int(fields[2]) == group:
            seconds += (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
            megabytes += pages * os.sysconf("SC_PAGE_SIZE") / 1e6
    return seconds, megabytes


def start(load, options):
    def delay(command):
        before = time.time()
        return float(subprocess.run([*command, "date", "+%s.%N"], capture_output=True, check=True).stdout) - before

    added = [delay([*RECORD, "--tail", "0", "--"]) - delay([]) for _ in range(7)]
    print(f"Start: median {statistics.median(added):.3f} s later, from {min(added):.3f} to {max(added):.3f}")


def cost(load, options):
    for name, command in MONITORS.items():
        with monitor(command) as group:
            (before, first), began = usage(group), time.monotonic()
            load("launch", options.seconds if name == "tracemerge" else options.seconds / 5)
            after, last = usage(group)
            share = (after - before) / (time.monotonic() - began)
            print(f"Cost of {name}: {share:.2%} of a core, {first:.1f} MB resident at first and {last:.1f} MB at last")


def slowdown(load, options):
    """All monitors stay loaded but stopped, and take turns in a shuffled order beside one long-lived loop.

    A monitor that is woken reads everything that fell due meanwhile, so this overstates the recorder's cost.
    """
    with ExitStack() as stack:
        groups = {}
        for name, command in MONITORS.items():
            groups[name] = stack.enter_context(monitor(command))
            os.killpg(groups[name], signal.SIGSTOP)
        rates = {name: [] for name in (None, *groups)}
        order = random.Random(0)
        for _ in range(options.rounds):
            for name in order.sample(list(rates), len(rates)):
                if name:
                    os.killpg(groups[name], signal.SIGCONT)
                rates[name].append(load("launch", options.round_seconds))
                if name:
                    os.killpg(groups[name], signal.SIGSTOP)
    print(f"Launches a second with no monitor: {statistics.mean(rates[None]):,.0f}")
    for name in groups:
        usual = statistics.mean(rates[name])
        slower = [(alone - beside) / usual for alone, beside in zip(rates[None], rates[name], strict=True)]
        half = stats.t.ppf(0.975, len(slower) - 1) * stats.sem(slower)
        print(f"Slowdown by {name}: {statistics.mean(slower):+.2%} ± {half:.2%} (95%, {len(slower)} rounds)")


def energy(load, options):
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)

    def counter():
        """Just after it has moved, since it moves in steps."""
        old = pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu)
        while (new := pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu)) == old:
            time.sleep(0.005)
        return new / 1e3

    draw = random.Random(0).uniform
    patterns = [("steady", [(6, 0)]), *[("bursts in step with the sensor", [(0.07, 0.11)] * 30)] * 2]
    patterns += [("random bursts", [(draw(0.02, 0.12), draw(0.06, 0.16)) for _ in range(60)]) for _ in range(6)]
    for name, pattern in patterns:
        with tracemerge.record(devices=0) as recording:
            time.sleep(0.3)
            before = counter()
            with tracemerge.region("load"):
                for busy, idle in pattern:
                    load("burn", busy)
                    time.sleep(idle)
                time.sleep(0.3)
                counted = counter() - before
        result = tracemerge.merge(recording.path)
        joules, sensor = result.regions.energy_j.item(), result.sensors.iloc[0]
        print(
            f"Energy, {name}: {joules:.1f} J in the region, {counted:.1f} J counted, {joules / counted - 1:+.2%}; "
            f"over the whole recording {1 / sensor.counter_ratio - 1:+.2%}"
        )


def main():
    parts = {part.__name__: part for part in (start, cost, slowdown, energy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--round-seconds", type=float, default=0.25)
    parser.add_argument("--alone", action="store_true", help="leave out the other monitors")
    options = parser.parse_args()
    for other in list(MONITORS)[1:] if options.alone else ():
        del MONITORS[other]
    source = Path(__file__).resolve().with_name("recorder_load.cu")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        subprocess.run(["nvcc", "-O2", "-arch=native", "-o", "load", source], check=True)
        subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"], check=True)
        with subprocess.Popen(["./load"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:

            def load(kind, seconds):
                print(kind, seconds, file=program.stdin, flush=True)
                return float(program.stdout.readline())

            load("launch", 0.3)
            os.sched_setaffinity(program.pid, [max(os.sched_getaffinity(0))])  # its rate differs from core to core
            for name in options.parts:
                parts[name](load, options)


if __name__ == "__main__":
    main()
