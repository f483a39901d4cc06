"""The daemon as a process: its folders, limits, log and signals."""

import logging
import os
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing

from .access import TOKEN, announced, own_token
from .config import Config, ConfigError, address
from .discovery import enclosing_capture
from .server import serving
from .service import Service
from .state import State, locked
from .text import printable

log = logging.getLogger(__name__)


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def _is_service() -> bool:
    return not sys.stderr.isatty() and any(name in os.environ for name in ("INVOCATION_ID", "KUBERNETES_SERVICE_HOST"))


def run_daemon(config: Config, on_start: Callable[[Service], None] | None = None) -> None:
    """Runs until SIGTERM or SIGINT. Raises ConfigError or OSError if it cannot start."""
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    listen = address(config.listen)
    for name, folder in (("state", config.state_folder), ("output", config.output_folder)):
        if inside := enclosing_capture(folder):
            raise ConfigError(f"{name} is inside the capture {inside}, which is never written to")
    config.state_folder.mkdir(0o700, parents=True, exist_ok=True)
    config.output_folder.mkdir(parents=True, exist_ok=True)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    with ExitStack() as stack:
        stack.enter_context(locked(config.state_folder))
        state = stack.enter_context(closing(State(config.state_folder)))
        service, token = Service(config, state), own_token(config.state_folder)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: service.stopping.set())
        try:
            url = stack.enter_context(serving(listen, service, token))
        except OSError as error:
            raise OSError(error.errno, f"cannot listen on {config.listen}: {error.strerror}") from None
        local = stack.enter_context(announced(config.state_folder, url))
        # A service's log is read by more people than may read the captures.
        link = f"/ needs the token in {config.state_folder / TOKEN}" if _is_service() else f"/?token={token}"
        log.info("status page: %s%s", local, link)
        log.info("serving %s/metrics; final files go to %s", url, config.output_folder)
        if on_start:
            on_start(service)
        service.run()
