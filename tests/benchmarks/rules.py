"""How long a real Prometheus takes over the rules with 1,024 ranks. Usage: python tests/benchmarks/rules.py

The scrape of a daemon on 8 simulated ranks is served 128 times over, as one run on as many hosts.
"""

import json
import re
import sys
import tempfile
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parent.parent))

from stepwatch.stream.simulator import Fault, Job
from support import prometheus
from support.commands import Daemon, stepwatch
from support.files import write_job
from support.recent import starting_now

HOSTS = 128
SECONDS = 120


def fleet_scrape(folder):
    with Daemon(folder) as daemon:
        write_job(
            daemon.root / "run",
            starting_now(Job(stages=2, replicas=4, steps=30, level=1, faults=(Fault(20, 1, "stall", 10**8),))),
        )
        daemon.wait_until_closed(8)
        lines = [line for line in daemon.get("/metrics")[1].splitlines() if "device=" in line]
    print(f"{len(lines) // 8} series for each device")
    text = "\n".join(lines) + "\n"
    return "".join(
        re.sub(r'rank="(\d)"', lambda rank, host=host: f'rank="{host * 8 + int(rank[1])}"', text).replace(
            "node0", f"node{host}"
        )
        for host in range(HOSTS)
    ).encode()


def main(folder):
    body = fleet_scrape(folder)

    class Fleet(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Fleet)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    stepwatch("assets", folder / "assets")
    # This gives each rate() half the samples that half an hour has at the usual 15 s.
    prometheus.SCRAPE_INTERVAL = "2s"
    rules, totals = sorted((folder / "assets").rglob("*.rules.yml")), []
    with prometheus.Prometheus(f"127.0.0.1:{server.server_port}", folder / "prometheus", rules) as running:
        time.sleep(SECONDS)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(5):
            groups = json.load(opener.open(f"{running.url}/api/v1/rules"))["data"]["groups"]
            assert all(rule["health"] == "ok" for group in groups for rule in group["rules"])
            totals.append(sum(group["evaluationTime"] for group in groups))
            time.sleep(2)
        ranks = running.query("count(stepwatch:straggler_score)")[0][1]
        alerts = running.query("count(ALERTS)")[0][1]
    print(
        f"{ranks:.0f} ranks, {alerts:.0f} alerts: all rules take {median(totals):.2f} s, at worst {max(totals):.2f} s"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
