"""trace_view.json: a Chrome trace with the vendor's layers."""

from .files import write_trace

__all__ = ["write_trace"]
