"""TASK_PMU_INFO: a row for each counter of each kernel."""

from collections.abc import Iterator

import numpy as np

from ...columns.joins import groups
from ...store.core_counters import MAX_COUNTERS
from ..common.sql import Tables
from ..file_format import Target

_TABLE = "TASK_PMU_INFO"
_RENAMED = {"aic_total_time": "aicore_time", "aiv_total_time": "aiv_time"}
_NO_SUCH_UNIT = "aiv_mac_", "aiv_mte1_"  # listed for a vector core, and always 0


def read_counters(target: Target, tables: Tables) -> Iterator[None]:
    listed = tables.integers(f"{_TABLE} GROUP BY name ORDER BY MIN(rowid) LIMIT {MAX_COUNTERS}", name="name")
    names = {tables.text(identity): identity for rows in listed for identity in rows["name"].tolist()}
    columns = {
        _RENAMED.get(name, name) + "(us)" * name.endswith("_time"): (
            f"COALESCE(MAX(CASE WHEN p.name = {identity} THEN CAST(p.value AS REAL) END), 9e999)"
        )
        for name, identity in names.items()
        if name and not name.startswith(_NO_SUCH_UNIT)
    }
    places = (f"COALESCE(CAST(TASK.{name} AS INTEGER), 0)" for name in ("startNs", "streamId", "deviceId"))
    dtype = np.dtype([("start", "<i8"), ("stream", "<i8"), ("device", "<i8"), *((f"_{n}", "<f8") for n in columns)])
    source = f"TASK JOIN {_TABLE} p USING (globalTaskId) GROUP BY TASK.rowid ORDER BY TASK.startNs"
    for rows in tables.select(source, dtype, *places, *columns.values()) if columns else ():
        for device, members in groups(rows["device"]):
            own = rows.take(members)
            values = {name: own[f"_{name}"] / (1000 if name.endswith("(us)") else 1) for name in columns}
            known = {name: np.where(np.isinf(each), np.nan, each.round(3)) for name, each in values.items()}
            if device in target.staging.devices:
                target.store.device(device).counters.add(own["start"], own["stream"], known)
        yield
