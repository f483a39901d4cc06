"""What one reader leaves in `store.extras` for a later one, or for a table."""

from collections.abc import Callable
from typing import TypeVar

from ...store.store import Store

T = TypeVar("T")


def found(store: Store, kind: type[T]) -> T | None:
    finding = store.extras.get(kind.__name__)
    return finding if isinstance(finding, kind) else None


def kept(store: Store, kind: type[T], make: Callable[[], T] | None = None) -> T:
    """The capture's one finding of this kind, which is made on first use."""
    finding = found(store, kind)
    if finding is None:
        finding = store.extras[kind.__name__] = (make or kind)()
    return finding
