"""The columns of each `aic_metrics` group, and how each comes from the events that a core counted."""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

CUBE, VECTOR = "aic", "aiv"
BITS_PER_GIB = 2**33


class Per(Enum):
    KERNEL = auto()
    CYCLE = auto()
    TIME = auto()  # a share of the cycles, times the core's time
    SECOND = auto()


class Metric(NamedTuple):
    """A weighted sum of events, over a unit or over another event. It is shown if its events were counted."""

    name: str
    weights: Mapping[int, float]
    per: Per | int = Per.KERNEL


Groups: TypeAlias = Mapping[str, tuple[Metric, ...]]

# Where cube and vector cores are apart, each lacks the other's units.
LACKS = {
    CUBE: r"vec|ub_(read|write)_bw(\(|_mte|_vector)|l0c_(read|write)_bw\(",
    VECTOR: r"mac_|cube_|mte1_|fixpipe_|l1_|l0[ab]_|l0c_\w+_cube",
}
# The vendor has these columns for the 310B too, but never a value in them.
VOID_ON_310B = r"vec_(?!exe_)|(ub_read|ub_write|l0c_write)_bw\("


def _terms(text: str) -> Iterator[tuple[str, dict[int, float]]]:
    """`name=4c+4d*64`: events in hexadecimal, as sample.json has them, and a weight for all of them."""
    for word in text.split():
        name, _, formula = word.partition("=")
        events, _, weight = formula.partition("*")
        yield name, {int(event, 16): float(weight or 1) for event in events.split("+")}


def _counts(text: str) -> tuple[Metric, ...]:
    return tuple(Metric(*term) for term in _terms(text))


def _ratios(text: str) -> tuple[Metric, ...]:
    return tuple(Metric(f"{name}_ratio", weights, Per.CYCLE) for name, weights in _terms(text))


def _pipes(text: str) -> tuple[Metric, ...]:
    units = ("time(us)", Per.TIME), ("ratio", Per.CYCLE)
    return tuple(Metric(f"{name}_{unit}", weights, per) for name, weights in _terms(text) for unit, per in units)


def _flows(text: str) -> tuple[Metric, ...]:
    """The weights are the bits that one request moves."""
    return tuple(
        Metric(f"{name}(GB/s)", {event: bits / BITS_PER_GIB for event, bits in weights.items()}, Per.SECOND)
        for name, weights in _terms(text)
    )


def _arithmetic(int32_lanes: int, misc_lanes: int) -> tuple[Metric, ...]:
    return (
        *_ratios("mac_fp16=49 mac_int8=4a vec_fp32=4b vec_fp16=4c+4d vec_int32=4e vec_misc=4f"),
        Metric("cube_fops", {0x49: 8192, 0x4A: 16384}),
        Metric("vector_fops", {0x4B: 64, 0x4C: 128, 0x4D: 64, 0x4E: int32_lanes, 0x4F: misc_lanes}),
    )


_ICACHE = Metric("icache_miss_rate", {0x55: 1}, 0x54)
_UB_SCALAR = "ub_read_bw_scalar=37*128 ub_write_bw_scalar=38*128"
_UB = _flows(f"ub_read_bw_vector=43*256 ub_write_bw_vector=44*256 {_UB_SCALAR}")

OF_910A: Groups = {
    "PipeUtilization": (*_pipes("vec=8 mac=a scalar=9 mte1=b mte2=c mte3=d"), _ICACHE),
    "ArithmeticUtilization": _arithmetic(64, 32),
    "Memory": _flows("""
        ub_read_bw=15*1024 ub_write_bw=16*1024 l1_read_bw=31*4096 l1_write_bw=32*2048
        main_mem_read_bw=12*64 main_mem_write_bw=13*64
    """),
    "MemoryL0": _flows("""
        l0a_read_bw=1b*4096 l0a_write_bw=1c*4096 l0b_read_bw=21*2048 l0b_write_bw=22*2048
        l0c_read_bw=27*2048 l0c_write_bw=29*2048 l0c_read_bw_cube=28*2048 l0c_write_bw_cube=2a*2048
    """),
    "MemoryUB": _UB,
    "ResourceConflictRatio": _ratios("vec_bankgroup_cflt=64 vec_bank_cflt=65 vec_resc_cflt=66"),
    "L2Cache": _counts("""
        write_cache_hit=500 write_cache_miss_allocate=502 r0_read_cache_hit=504 r0_read_cache_miss_allocate=506
        r1_read_cache_hit=508 r1_read_cache_miss_allocate=50a
    """),
}
OF_310P: Groups = {**OF_910A, "ArithmeticUtilization": _arithmetic(16, 16)}
OF_310B: Groups = {
    **OF_910A,
    "PipelineExecuteUtilization": _pipes(
        "vec_exe=12c mac_exe=49+4a scalar_exe=9 mte1_exe=302 mte2_exe=c mte3_exe=d fixpipe_exe=303"
    ),
    "MemoryUB": _flows(f"ub_read_bw_vector=17f+180*256 ub_write_bw_vector=191*256 {_UB_SCALAR}"),
}
OF_910B: Groups = {
    **OF_910A,
    "PipeUtilizationExct": (*_pipes("mac=416+417 scalar=9 mte1=302 mte2=c fixpipe=303"), _ICACHE),
    "Memory": _flows("""
        ub_read_bw=15*1024 ub_write_bw=16*1024 l1_read_bw=31*4096 l1_write_bw=32*1024
        main_mem_read_bw=12*64 main_mem_write_bw=13*64 l2_read_bw=f*2048 l2_write_bw=10*2048
    """),
    "MemoryL0": _flows("""
        l0a_read_bw=1b*4096 l0a_write_bw=1c*4096 l0b_read_bw=21*4096 l0b_write_bw=22*2048
        l0c_read_bw=27*2048 l0c_write_bw=29*2048 l0c_read_bw_cube=28*8192 l0c_write_bw_cube=2a*8192
    """),
    "MemoryAccess": (
        *_counts("read_main_memory_datas(KB)=50d+50e*.125 write_main_memory_datas(KB)=50c*.125"),
        Metric("GM_to_L1_datas(KB)", {0x32: 0.25, 0x206: -0.25}),
        Metric("L0C_to_L1_datas(KB)", {0x206: 0.125}),
        Metric("L0C_to_GM_datas(KB)", {0x20C: 0.125, 0x206: -0.125}),
        *_counts("GM_to_UB_datas(KB)=3e*.125 UB_to_GM_datas(KB)=3d*.125"),
    ),
}
OF_950: Groups = {
    "PipeUtilization": (
        *_pipes("vec=501 mac=301 scalar=1 mte1=701 mte2=202 mte3=203 fixpipe=714"),
        Metric("icache_miss_rate", {0x35: 1}, 0x34),
    ),
    "ArithmeticUtilization": (*_ratios("mac_fp16=323 mac_int8=324"), Metric("cube_fops", {0x323: 8192, 0x324: 16384})),
    "Memory": (
        Metric("ub_read_bw(GB/s)", {0x56F: 1024 / BITS_PER_GIB, 0x571: 256 / BITS_PER_GIB}, Per.SECOND),
        *_flows("""
            ub_write_bw=570*1024 l1_read_bw=707*4096 l1_write_bw=709*2048
            main_mem_read_bw=400*64 main_mem_write_bw=401*64
        """),
    ),
    "MemoryL0": _flows("""
        l0a_read_bw=304*4096 l0a_write_bw=703*4096 l0b_read_bw=306*2048 l0b_write_bw=705*2048
        l0c_read_bw=712*2048 l0c_read_bw_cube=30a*2048 l0c_write_bw_cube=308*2048
    """),
    "MemoryUB": _flows("""
        ub_read_bw_vector=571*256 ub_write_bw_vector=572*256 ub_read_bw_scalar=3*128 ub_write_bw_scalar=5*128
        fixp2ub_write_bw=70c*2048
    """),
    "ResourceConflictRatio": (*_ratios("vec_bank_cflt=540+556"), Metric("vec_resc_cflt_ratio", {0x528: 1}, 0x502)),
    "L2Cache": _counts("""
        read_local_l2_hit=424 read_local_l2_miss=425 read_local_l2_victim=426
        write_local_l2_hit=42a write_local_l2_miss=42b write_local_l2_victim=42c
    """),
}
# By platform_version.
GROUPS = {
    platform: groups
    for platforms, groups in (
        ("1", OF_910A),
        ("2 3 4", OF_310P),
        ("5", OF_910B),
        ("7 8 11", OF_310B),
        ("15 16", OF_950),
    )
    for platform in platforms.split()
}
