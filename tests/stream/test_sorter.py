import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwatch.stream.columns import external_sort
from stepwatch.stream.columns.rows import columns, join

ROW = columns(i8="start place")


@given(st.lists(st.lists(st.integers(-20, 20), max_size=40), max_size=12))
@settings(max_examples=200)
def test_many_runs_come_out_as_one_stable_sort_with_equal_keys_together(batches):
    rows = np.array([(key, place) for place, key in enumerate(key for batch in batches for key in batch)], ROW)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (("RUN_BYTES", 20 * ROW.itemsize), ("SAMPLE_ROWS", 4), ("BATCH_ROWS", 16)):
            patch.setattr(external_sort, name, value)
        sorting = external_sort.Sorter(io.BytesIO, ROW)
        for part in np.split(rows, np.cumsum([len(batch) for batch in batches], dtype=int)):
            sorting.add(part)
        found = list(sorting.batches())
    assert join(found, ROW).tolist() == sorted(rows.tolist())
    assert sum(len(set(batch["start"])) for batch in found) == len(set(rows["start"]))
