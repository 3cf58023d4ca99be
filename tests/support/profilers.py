"""Writers of small PyTorch, Perfetto, rocpd, rocprofv3 and Nsight Compute files, in the profilers' layouts."""

import csv
import json
import sqlite3
from contextlib import closing
from pathlib import Path

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

from tests.support.files import EPOCH_NS, PID

BOOT_NS = 10**12  # the boot-time clock at EPOCH_NS, as in write_recording
NVTX = "thread Domain:Push/Pop_Range:PL_Type:PL_Value:CLR_Type:Color:Msg_Type:Msg"


def event(cat, name, ts, dur=1, pid=PID, tid=PID, **args):
    """A PyTorch event. `ts` and `dur` may be text, which is written as a bare number."""
    return {
        "ph": "X",
        "cat": cat,
        "name": name,
        "pid": pid,
        "tid": tid,
        "ts": f"<{ts}>",
        "dur": f"<{dur}>",
        "args": args,
    }


def kineto(events, path="trace.json", indent=None, after=None, **header):
    text = json.dumps({"schemaVersion": 1, **header, "traceEvents": events, **(after or {})}, indent=indent)
    Path(path).write_text(text.replace('"<', "").replace('>"', ""))
    return Path(path)


class Proto:
    """One process's Perfetto trace, on one sequence with interned strings. Times are nanoseconds after BOOT_NS."""

    def __init__(self, pid=PID, epoch_ns=EPOCH_NS):
        self.trace, self.pid, self.interned, self.tracks = Trace(), pid, {}, {}
        for clock, time in ((6, BOOT_NS), (1, epoch_ns)):
            (self.trace.packet or [self.trace.packet.add()])[0].clock_snapshot.clocks.add(
                clock_id=clock, timestamp=time
            )
        self.trace.packet.add().trace_config.data_sources.add().config.name = "track_event"
        first = self.packet(sequence_flags=1)
        first.trace_packet_defaults.timestamp_clock_id = 64
        first.trace_packet_defaults.track_event_defaults.track_uuid = 2**63 + pid
        self.packet(track_descriptor={"uuid": pid, "process": {"pid": pid, "process_name": "/opt/app"}})
        thread = {"pid": pid, "tid": pid, "thread_name": "main"}
        self.packet(track_descriptor={"uuid": 2**63 + pid, "parent_uuid": pid, "thread": thread})

    def packet(self, **fields):
        return self.trace.packet.add(**{"trusted_packet_sequence_id": 2, **fields})

    def intern(self, packet, table, name):
        if (table, name) not in self.interned:
            self.interned[table, name] = len(self.interned) + 1
            getattr(packet.interned_data, table).add(iid=len(self.interned), name=name)
        return self.interned[table, name]

    def event(self, kind, time, track=None, unit=None):
        if track and track not in self.tracks:
            self.tracks[track] = self.pid * 1000 + len(self.tracks)
            described = {"uuid": self.tracks[track], "parent_uuid": self.pid, "name": track}
            self.packet(track_descriptor=described | ({"counter": {"unit_name": unit}} if unit else {}))
        fields = {"type": kind} | ({"track_uuid": self.tracks[track]} if track else {})
        return self.packet(timestamp=BOOT_NS + time, timestamp_clock_id=6, sequence_flags=2, track_event=fields)

    def slice(self, category, name, start, end, track=None, flow=None, **annotations):
        packet = self.event(1, start, track)
        begin = packet.track_event
        begin.name_iid = self.intern(packet, "event_names", name)
        begin.category_iids.append(self.intern(packet, "event_categories", category))
        begin.flow_ids.extend([flow ^ 2**63] if flow else [])
        for key, value in annotations.items():
            field = "string_value" if isinstance(value, str) else "uint_value"
            begin.debug_annotations.add(name_iid=self.intern(packet, "debug_annotation_names", key), **{field: value})
        if end is not None:
            self.event(2, end, track)
        return self

    def kernel(self, name, start, end, launch, gpu=0, **annotations):
        flow = len(self.trace.packet)
        self.slice("rocm_hip_api", "hipLaunchKernel", launch, launch + 1, flow=flow)
        track = f"GPU Kernel Dispatch [{gpu}] Queue 1"
        return self.slice("rocm_kernel_dispatch", name, start, end, track, flow, **annotations)

    def counter(self, track, points, unit="watts"):
        for time, value in points:
            self.event(4, time, track, unit).track_event.double_counter_value = value
        return self

    def write(self, path="trace.proto"):
        Path(path).write_bytes(self.trace.SerializeToString())
        return Path(path)


class Rocpd:
    """The columns that are read, under the names of schema 3 or 4. Row ids differ from the pids and tids."""

    def __init__(self, version, suffix="_0a1b", host="node0", pid=PID, environment=None):
        self.version, self.suffix, self.tables = version, suffix, {}
        self.insert("metadata", tag="schema_version", value="3" if version == 3 else f"{version}.0.0")
        self.insert("info_node", hostname=host)
        self.insert("info_process", pid=pid, command="/opt/app --fast", environment=json.dumps(environment or {}))
        self.insert("info_thread", pid=1, tid=pid, name="main")
        self.insert("info_agent", type="CPU", type_index=0, product_name="EPYC", extdata="{}")
        for gpu in (0, 1):
            place = json.dumps({"domain": 0, "location_id": (0xC1 + gpu) << 8})
            self.insert("info_agent", type="GPU", type_index=gpu, product_name="AMD Instinct MI250X", extdata=place)
        self.string("")

    def insert(self, table, **values):
        filled = self.tables.setdefault(table, [])
        filled.append({"id": len(filled) + 1, **values})
        return len(filled)

    def string(self, text):
        return self.insert("string", string=text)

    def times(self, **times):
        if self.version == 3:
            return {key: BOOT_NS + time for key, time in times.items()}
        return {f"{key}_id": self.insert("timestamp", value=BOOT_NS + time) for key, time in times.items()}

    def interval(self, table, category, start, end, link=0, extdata="{}", gpu=None, **values):
        named = self.string(category) if self.version == 3 else self.insert("info_category", name=category)
        event_id = self.insert("event", category_id=named, stack_id=link, correlation_id=0, extdata=extdata)
        owner = {"pid": 1, "tid": 1, "agent_id": None if gpu is None else gpu + 2, "stream_id": 5}
        owner = owner if self.version == 3 else {"track_id": self.insert("track", **owner)}
        self.insert(table, event_id=event_id, **self.times(start=start, end=end), **owner, **values)
        return self

    def region(self, category, name, start, end, **values):
        return self.interval("region", category, start, end, name_id=self.string(name), **values)

    def roctx(self, label, start, end):
        return self.region(
            "MARKER_CORE_RANGE_API", "roctxThreadRangeA", start, end, extdata=json.dumps({"message": label})
        )

    def kernel(self, name, start, end, launch, gpu=0):
        link = len(self.tables["string"])
        self.region("HIP_RUNTIME_API_EXT", "hipLaunchKernel", launch, launch + 1, link=link)
        symbol = self.insert("info_kernel_symbol", kernel_name="_Z1fv.kd", display_name=name)
        sizes = {f"{size}_size_{axis}": 1 for size in ("grid", "workgroup") for axis in "xyz"}
        return self.interval("kernel_dispatch", "KERNEL_DISPATCH", start, end, link, gpu=gpu, kernel_id=symbol, **sizes)

    def copy(self, direction, source, target, start, end):
        ends = {"src_agent_id": source, "dst_agent_id": target, "size": 4096}
        return self.interval("memory_copy", "MEMORY_COPY", start, end, name_id=self.string(direction), **ends)

    def power(self, gpu, points):
        counters = [self.insert("info_pmc", name=name, agent_id=gpu + 2) for name in ("device_power", "device_temp")]
        for time, watts in points:
            event_id = self.insert("event", category_id=0, stack_id=0, correlation_id=0, extdata="{}")
            for counter, value in zip(counters, (watts, 40), strict=True):
                self.insert("pmc_event", event_id=event_id, pmc_id=counter, value=value)
                self.insert("sample", event_id=event_id, **self.times(timestamp=time))
        return self

    def write(self, path="results.db"):
        with closing(sqlite3.connect(path)) as db, db:
            for table, filled in self.tables.items():
                name, keys = f"rocpd_{table}{self.suffix}", list(filled[0])
                db.execute(f"create table {name} (id integer primary key, {', '.join(keys[1:])})")
                db.executemany(f"insert into {name} values ({', '.join(f':{key}' for key in keys)})", filled)
                db.execute(f"create view if not exists rocpd_{table} as select * from {name}")
        return Path(path)


def rocprofv3(prefix="1_", pid=PID, kernels=(), calls=(), agent="Agent 2", shift=0):
    """Kernels are (name, id, start, end), and calls (domain, name, id, start, end), in nanoseconds after BOOT_NS."""
    base = BOOT_NS + shift
    times = '"Correlation_Id","Start_Timestamp","End_Timestamp"'
    files = {
        "kernel_trace": [
            f'"Kind","Agent_Id","Queue_Id","Thread_Id","Kernel_Name",{times}',
            *(f'"KERNEL_DISPATCH","{agent}",1,{pid},"{n}",{i},{base + s},{base + e}' for n, i, s, e in kernels),
        ],
        "agent_info": [
            '"Node_Id","Logical_Node_Id","Agent_Type","Location_Id","Domain","Product_Name"',
            '0,0,"CPU",0,0,"EPYC"',
            '1,1,"GPU",256,0,"AMD Instinct MI210"',
            '2,2,"GPU",512,0,"AMD Instinct MI210"',
        ],
    }
    for domain, name, number, start, end in calls:
        header = [f'"Domain","Function","Process_Id","Thread_Id",{times}']
        lines = files.setdefault(f"{domain.split('_')[0].lower()}_api_trace", header)
        lines.append(f'"{domain}","{name}",{pid},{pid},{number},{base + start},{base + end}')
    for name, lines in files.items():
        Path(f"{prefix}{name}.csv").write_text("\n".join([*lines, ""]))


def details(launches, path="counters.csv"):
    """Nsight Compute's details page. `launches` are (kernel, the names of its ranges, {metric: (unit, value)})."""
    with Path(path).open("w", newline="") as file:
        file.write("==PROF== Connected to process 7 (app)\n")
        rows = csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n")
        rows.writerow(
            ["ID", "Process ID", NVTX, "Kernel Name", "Section Name", "Metric Name", "Metric Unit", "Metric Value"]
        )
        for number, (kernel, ranges, metrics) in enumerate(launches):
            stack = "7  " + "".join(f'"<default domain>:{name}{":none" * 6}" ' for name in ranges) if ranges else ""
            for metric, (unit, value) in metrics.items():
                rows.writerow(
                    [number, 7, stack, kernel, "s", metric, unit, value if isinstance(value, str) else f"{value:,.2f}"]
                )
    return Path(path)
