"""Long exported traces, made by repeating a short one."""

import gzip
import json
import re
from collections import defaultdict
from decimal import Decimal

import numpy as np

IDS = "connection_id", "correlation_id", "correlation"
ID_STRIDE = 10_000_000


def load(path):
    with (gzip.open if path.suffix == ".gz" else open)(path) as file:
        return json.load(file)


def write_repeated(trace, target, megabytes):
    """As in a real export, all of one process comes before the next, and what each is called comes last."""
    is_object = isinstance(trace, dict)
    events = trace["traceEvents"] if is_object else trace
    timed = [event for event in events if event["ph"] != "M"]
    starts = [int(Decimal(str(event["ts"]))) for event in timed if event["ph"] == "X" and event.get("cat") != "Trace"]
    period = 2 * (max(starts) - min(starts))
    steps = sum("ProfilerStep#" in event["name"] for event in timed)
    sections = defaultdict(list)
    for event in timed:
        sections[event["pid"], event.get("cat")].append(_template(event, period, steps))
    times = max(1, round(megabytes * 1e6 / len(json.dumps(timed))))
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("w") as file:
        file.write('{"schemaVersion": 1, "traceEvents": [' if is_object else "[")
        for section in sections.values():
            text = "".join(text for text, _ in section)
            first, stride = np.array([pair for _, pairs in section for pair in pairs], object).T
            for repeat in range(times):
                file.write(text % tuple(first + stride * repeat))
        file.write(json.dumps([event for event in events if event["ph"] == "M"])[1:] + "}" * is_object)
    return times


def _template(event, period, steps):
    """The event with `%d` for each number that grows, and each one's first value and stride."""
    text = json.dumps(event).replace("%", "%%")
    patterns = {
        r'("ts": "?)([0-9]+)': period,
        rf'("(?:{"|".join(IDS)})": )([0-9]+)': ID_STRIDE,
        r"(ProfilerStep#)([0-9]+)": steps,
        r'("id": "?)([0-9]+)(?="?[,}])': ID_STRIDE << 32,
    }
    pairs = [(m.start(), int(m[2]), stride) for pattern, stride in patterns.items() for m in re.finditer(pattern, text)]
    for pattern in patterns:
        text = re.sub(pattern, r"\1%d", text)
    return f"{text}, ", [(first, stride) for _, first, stride in sorted(pairs)]
