"""What `stepwatch merge` wrote, and how far it is from a simulated job's truth."""

import gzip
import json
from collections import defaultdict

import numpy as np

from .commands import Results, read_csv, stepwatch


class Merged(Results):
    def __init__(self, output, *arguments, status=0):
        done = stepwatch("merge", *arguments, "--output", output, "--json", status=status)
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
