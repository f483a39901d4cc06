"""What is known of a capture's memory."""

from .spool import Spool


class Memory:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
