"""The vendor's names for whose memory a row describes."""

import numpy as np

from ...columns.joins import map_distinct
from ...columns.rows import Array
from ...columns.strings import Strings
from ...store.memory_tables import Pool

_POOLS = {
    "pta": Pool.FRAMEWORK,
    "mindspore": Pool.FRAMEWORK,
    "ge": Pool.GE,
    "workspace": Pool.WORKSPACE,
    "app": Pool.PROCESS,
    "device": Pool.DEVICE,
}
# By number. CANN has given up the names from MDCLOCATION to MLL, ASCENDDK, MDCFUSA and MDCMAP, but not their numbers.
MODULES = """
    SLOG IDEDD SCC HCCL FMK CCU DVPP RUNTIME CCE HDC DRV NET MDCLOCATION MDCPERCEPTION MDCFSM MDCCOMMON MDCMONITOR
    MDCBSWP MDCDEFAULT MDCSC MDCPNC MLL DEVMM KERNEL LIBMEDIA CCECPU ASCENDDK ROS HCCP ROCE TEFUSION PROFILING DP APP TS
    TSDUMP AICPU LP TDT FE MD MB ME IMU IMP GE MDCFUSA CAMERA ASCENDCL TEEOS ISP SIS HSM DSS PROCMGR BBOX AIVECTOR TBE
    FV MDCMAP TUNE HSS FFTS OP UDF HICAID TSYNC AUDIO TPRT ASCENDCKERNEL ASYS ATRACE RTC SYSMONITOR AMP ADETECT MBUFF
    CUSTOM
""".split()


def assign_pools(records: Array, strings: Strings) -> Array:
    """Sets each record's pool from its name. Returns which ones are no mere sum of two pools, such as PTA+GE."""
    records["pool"] = map_distinct(lambda name: _POOLS.get(strings[name].lower(), Pool.OTHER), "u1", records["name"])
    return map_distinct(lambda name: not strings[name].upper().endswith("+GE"), bool, records["name"])


def name_modules(rows: Array, numbers: Array, names: dict[int, str], strings: Strings) -> None:
    rows["module"] = np.clip(numbers, 0, 2**31)
    rows["name"] = map_distinct(lambda number: strings.intern(names.get(number, "UNKNOWN")), "u4", numbers)
