"""The daemon as a process: its folders, limits, log and signals."""

import logging
import resource
import signal
from collections.abc import Callable
from contextlib import ExitStack

from .config import Config, ConfigError, address
from .discovery import enclosing_capture
from .server import serving
from .service import Service
from .text import printable

log = logging.getLogger(__name__)


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def run_daemon(config: Config, on_start: Callable[[Service, str], None] | None = None) -> None:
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

    service = Service(config)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: service.stopping.set())
    with ExitStack() as stack:
        try:
            url = stack.enter_context(serving(listen, service))
        except OSError as error:
            raise OSError(error.errno, f"cannot listen on {config.listen}: {error.strerror}") from None
        log.info("serving %s/metrics; final files go to %s", url, config.output_folder)
        if on_start:
            on_start(service, url)
        service.run()
