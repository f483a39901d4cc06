"""What MindSpore's full op names say: `Default/network-Net/MatMul-op12`."""

import re

_COMMUNICATION = re.compile(
    r"(Hcom)?(AllReduce|AllGather|ReduceScatter|Broadcast|All[tT]oAll[vV]?|NeighborExchange(V2)?|Send|Receive)"
)
_CONTROL = re.compile(r"Stream(Send|Recv|Switch|Active)|Label(Set|Goto|Switch)|Profiling|EndGraph")


def short_name(name: str) -> str:
    return name.rpartition("/")[2]


def type_in(name: str) -> str:
    return short_name(name).partition("-")[0]


def is_communication(name: str) -> bool:
    return bool(_COMMUNICATION.fullmatch(type_in(name)))


def is_control(name: str) -> bool:
    """Such an op only orders the streams, and its time is a wait."""
    return bool(_CONTROL.fullmatch(type_in(name)))
