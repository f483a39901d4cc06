"""A table as a dict of columns, in forms that pandas and polars both take without loss."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, get_args, get_type_hints

import numpy as np

from ...stream.columns.rows import Array
from ...stream.results import Step

if TYPE_CHECKING:
    import pandas
    import polars

STEP_TYPES: dict[str, type] = {name: (get_args(hint) or (hint,))[0] for name, hint in get_type_hints(Step).items()}
EXACT_IN_A_FLOAT = 2**53


class _Exact(list[int | None]):
    """pandas makes floats of a list with a None in it, which would round epoch times to 256 ns."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(list(self), dtype or object)


def _column(values: Array, kind: type) -> Array | list[Any]:
    if kind is str:
        return list(values)
    if values.dtype == object and None in (listed := values.tolist()):
        return _Exact(listed) if any(abs(each or 0) > EXACT_IN_A_FLOAT for each in listed) else list(listed)
    return values.astype(kind, copy=False)


class Columns(dict[str, Any]):
    """Numbers that are all known are a numpy array. Any other column is a list, with None for what is unknown."""

    def __init__(self, types: Mapping[str, type], values: Mapping[str, Array]) -> None:
        super().__init__({name: _column(values[name], kind) for name, kind in types.items()})
        self.types = dict(types)

    @classmethod
    def of_records(cls, types: Mapping[str, type], records: Iterable[Mapping[str, object]]) -> Self:
        records = list(records)
        return cls(types, {name: np.array([each[name] for each in records], object) for name in types})

    @property
    def rows(self) -> int:
        return len(next(iter(self.values())))

    def __repr__(self) -> str:
        return f"<Columns: {self.rows} rows of {', '.join(self)}>"

    def to_pandas(self) -> "pandas.DataFrame":
        """With nullable types, which are the same for every capture."""
        import pandas

        dtypes = {int: "Int64", bool: "boolean", str: "string"}
        return pandas.DataFrame({name: pandas.array(self[name], dtypes[kind]) for name, kind in self.types.items()})

    def to_polars(self) -> "polars.DataFrame":
        """With the same types for every capture, also where a column is empty or all unknown."""
        import polars

        return polars.DataFrame(self, schema=self.types)
