"""Tells systemd how the daemon is doing, by the datagrams of sd_notify(3)."""

import logging
import os
import socket
import time
from collections.abc import Callable
from math import inf

from .safe_text import printable

log = logging.getLogger(__name__)

STATUS_SECONDS = 1
SEND_SECONDS = 1


class Notifier:
    """Without NOTIFY_SOCKET it does nothing."""

    def __init__(self) -> None:
        name, period = os.environ.get("NOTIFY_SOCKET", ""), os.environ.get("WATCHDOG_USEC", "")
        self._address = f"\0{name[1:]}" if name.startswith("@") else name
        is_for_us = os.environ.get("WATCHDOG_PID") in (None, str(os.getpid()))
        is_watched = is_for_us and period.isdecimal() and int(period) > 0
        # Pinging after a quarter of the period leaves the rest for one slow round.
        self._ping_seconds = int(period) / 4e6 if is_watched else inf
        self._ping_due = 0 if is_watched else inf
        self._status, self._status_due = "", 0.0
        self._is_failing = False

    def ready(self) -> None:
        self._send("READY=1")

    def reloading(self) -> None:
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def working(self, status: Callable[[], str]) -> None:
        """Call it from the working loop, so that the pings stop when the work does."""
        now = time.monotonic()
        if now >= self._ping_due:
            self._ping_due = now + self._ping_seconds
            self._send("WATCHDOG=1")
        if self._address and now >= self._status_due:
            self._status_due = now + STATUS_SECONDS
            if (text := printable(status())) != self._status:
                self._status = text
                self._send(f"STATUS={text}")

    def _send(self, message: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.settimeout(SEND_SECONDS)
                channel.connect(self._address)
                channel.send(message.encode())
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                log.warning("systemd cannot be notified through NOTIFY_SOCKET: %s", error.strerror or error)
            self._is_failing = True
