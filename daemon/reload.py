"""Takes a changed config into the running daemon: all of it that can be taken, or none if it is bad."""

import logging
from collections.abc import Callable

import msgspec

from .config import Config, ConfigError
from .server.routes import Server
from .server.tls import identity_of
from .system.safe_text import describe

log = logging.getLogger(__name__)

_NEED_A_RESTART = "listen", "state", "output", "window_steps", "history"
_TLS = "tls_cert", "tls_key"  # the certificate can be renewed, but TLS cannot be turned on or off


def reload(server: Server, read_config: Callable[[], Config]) -> bool:
    """Returns whether the config was good."""
    old = server.service.registry.config
    try:
        new = read_config()
        identity = identity_of(new)
        if identity and server.identity:
            server.access.announce(server.url, identity.certificate)
            server.identity = identity
    except (ConfigError, OSError) as error:
        log.error("the config was not reloaded, and the old one stays: %s", describe(error))
        return False
    changed = [key for key in Config.__struct_fields__ if getattr(old, key) != getattr(new, key)]
    fixed = _NEED_A_RESTART + _TLS * (bool(identity) != bool(server.identity))
    kept = {key: getattr(old, key) for key in changed if key in fixed}
    server.service.reconfigure(msgspec.structs.replace(new, **kept))
    if kept:
        log.warning("a restart is needed to change %s", ", ".join(kept))
    log.info("the config was reloaded; changed: %s", ", ".join(key for key in changed if key not in kept) or "no key")
    return True
