"""The process: command line, config, discovery, tailing and HTTP. `open_capture` is the way in for notebooks."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .notebook import Captures, DamageWarning, NoCapture, open_capture

__all__ = ["Captures", "DamageWarning", "NoCapture", "open_capture"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Imports late, as every command passes through here."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import notebook

        return getattr(notebook, name)
