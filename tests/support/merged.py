"""What `stepwatch merge` wrote, and how far it is from a simulated job's truth."""

import gzip
import json
from collections import defaultdict

import numpy as np

from .commands import Results, read_csv, stepwatch


class Merged(Results):
    def __init__(self, output, *arguments, **options):
        done = stepwatch("merge", *arguments, "--output", output, "--json", **options)
        self.summary, self.said = json.loads(done.stdout), done.stderr
        self.ranks, self.trace_path = self.summary["ranks"], output
        if output.suffix == ".gz":
            self.trace_path = output.with_suffix("")
            self.trace_path.write_bytes(gzip.decompress(output.read_bytes()))
        self.rows = read_csv(output.with_name(self.summary["table"].rpartition("/")[2]))

    def misplaced(self, truth):
        """For each of `ranks` with a reference: how far its steps are from their place on that one's clock."""
        true = {(step.rank, step.step): step for step in truth}
        seen = defaultdict(list)
        for event in self.events():
            if event["name"].startswith("Step "):
                rank, number = int(event["layer"].split()[1]), int(event["name"].split()[1])
                step = true[rank, number]
                seen[rank, number] += [(step.start_ns, event["start_ns"]), (step.at_ns, event["end_ns"])]

        def edges(each):
            """True times, and how much later the trace has them."""
            times, shown = np.array([pair for number in each["steps"] for pair in seen[each["rank"], number]]).T
            return times - truth[0].start_ns, shown - times

        clocks = {(each["window"], each["name"]): np.polyfit(*edges(each), 1) for each in self.ranks}
        for each in self.ranks:
            if each["reference"]:
                times, late = edges(each)
                yield each, round(np.abs(late - np.polyval(clocks[each["window"], each["reference"]], times)).max())


US, MS = 1000, 10**6
EPOCH = 1_780_000_000 * 10**9
BASE = EPOCH - 10**9


class Training:
    """Ranks that only compute and meet, for what the simulator does not vary: drift over hours, windows that differ.

    `plan` is one step: each entry is a kind of collective, and the groups of ranks that then run one each. A rank's
    events are (step, kind, group, start, end), in true time.
    """

    def __init__(
        self, plan, steps, seed=0, work_ns=3 * MS, jitter=0.02, end_noise_ns=5 * US, slow=None, skew_ns=5 * MS
    ):
        random, count = np.random.default_rng(seed), 1 + max(max(group) for _, groups in plan for group in groups)
        self.offsets, self.rates = random.uniform(-skew_ns, skew_ns, count), random.uniform(-40e-6, 40e-6, count)
        self.events = [[] for _ in range(count)]
        now, weights = np.full(count, EPOCH), random.uniform(0.3, 1.7, (len(plan), 2))
        pace = np.where(np.arange(count) == slow, 1.3, 1)
        for step in range(steps):
            for (kind, groups), (work, transfer) in zip(plan, weights, strict=True):
                now += (work_ns * work * pace * random.normal(1, jitter, count)).astype(int)
                for group in groups:
                    end = now[list(group)].max() + int(400 * US * transfer * random.normal(1, jitter))
                    for rank in group:
                        own = end + int(abs(random.normal(0, end_noise_ns)))
                        self.events[rank].append((step, kind, group, int(now[rank]), int(own)))
                        now[rank] = own

    def clock(self, rank, time):
        return time + round(self.offsets[rank] + self.rates[rank] * (time - EPOCH))

    def write_kineto(self, path, ranks, steps=None, marks=True, names=True, stated=True):
        """The first rank's clock goes for all of them, each of which is a device."""
        events, clock = [], lambda time: (self.clock(ranks[0], time) - BASE) / 1000

        def add(cat, name, start, end, pid=99, tid=99, **args):
            span = {"ts": round(clock(start), 3), "dur": round(clock(end) - clock(start), 3)}
            events.append({"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, **span, "args": args})

        for rank in ranks:
            edges, previous = {}, EPOCH
            for step, kind, group, start, end in self.events[rank]:
                if steps is None or step in steps:
                    edges[step] = edges.get(step, (previous,))[0], end
                    about = {"Collective name": kind, "Process Group Name": "-".join(map(str, group))} if names else {}
                    add(
                        "cuda_runtime",
                        "cudaLaunchKernel",
                        previous + 2 * US,
                        previous + 3 * US,
                        correlation=len(events),
                    )
                    add("kernel", f"ncclDevKernel_{kind}", start, end, rank, 7, correlation=len(events) - 1, **about)
                previous = end
            for step, (start, end) in edges.items() if marks and rank == ranks[0] else ():
                add("user_annotation", f"ProfilerStep#{step}", start + US, end)
        head = {"schemaVersion": 1, "baseTimeNanoseconds": BASE} | (
            {"distributedInfo": {"rank": ranks[0]}} if stated else {}
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(head | {"traceEvents": events}))
