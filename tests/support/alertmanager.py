"""A real Alertmanager on loopback, which delivers to a webhook of our own."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from support.prometheus import free_address, installed


class Alertmanager:
    def __init__(self, folder):
        self.folder, self.address = folder, free_address()
        self._delivered = []

    def firing(self, **labels):
        """The alerts with those labels that the webhook has been told of, once each."""
        alerts = {alert["fingerprint"]: alert for alert in list(self._delivered) if alert["status"] == "firing"}
        return [alert for alert in alerts.values() if labels.items() <= alert["labels"].items()]

    def __enter__(self):
        program, delivered = installed("prometheus-alertmanager"), self._delivered

        class Webhook(BaseHTTPRequestHandler):
            def do_POST(self):
                delivered.extend(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alerts"])
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._webhook = HTTPServer(("127.0.0.1", 0), Webhook)
        threading.Thread(target=self._webhook.serve_forever, daemon=True).start()
        self.folder.mkdir(parents=True)
        receiver = {"name": "test", "webhook_configs": [{"url": f"http://127.0.0.1:{self._webhook.server_port}/"}]}
        route = {"receiver": "test", "group_by": ["..."], "group_wait": "0s", "group_interval": "1s"}
        (self.folder / "config.yml").write_text(json.dumps({"route": route, "receivers": [receiver]}))
        flags = {
            "config.file": self.folder / "config.yml",
            "storage.path": self.folder,
            "web.listen-address": self.address,
            "cluster.listen-address": "",
        }
        with (self.folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [program, *(f"--{key}={value}" for key, value in flags.items())], stderr=log
            )
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.wait()
        self._webhook.shutdown()
        self._webhook.server_close()
