"""trace_view.json: a Chrome trace with the vendor's layers."""

from .splitting import write_trace

__all__ = ["write_trace"]
