"""Names cut down to their kind. Raw ones hold shapes, addresses, paths and counters."""

import re
from functools import lru_cache

OTHER = "other"
_TYPE = re.compile(r"[A-Za-z][A-Za-z0-9]{0,47}")
_BINARY = re.compile(r"_[0-9a-f]{16,}.*|(-op|_)[0-9]+$", re.DOTALL)
_VARYING = re.compile(r"0x[0-9a-fA-F]+|(?<![A-Za-z0-9])[0-9]+|(?<=-op)[0-9]+")
_COLLECTIVE = re.compile(r"^(hcom_|Hcom|hccl_?)|(Mc2)?(Aicpu|Aiv)Kernel$|_$")


@lru_cache(4096)
def kernel_type(name: str, stated: str) -> str:
    """Level0 states no type, but its names end in one: `aclnnCast_CastAiCore_Cast`, `Default/net/MatMul-op12`."""
    kind = stated or _BINARY.sub("", name.rpartition("/")[2]).rpartition("_")[2]
    return kind if _TYPE.fullmatch(kind) else OTHER


@lru_cache(256)
def collective_type(item: str) -> str:
    return kernel_type(_COLLECTIVE.sub("", item), "")


@lru_cache(4096)
def range_kind(name: str) -> str:
    """For comparing a host range with its like in other steps. This is no label: it may still hold a path."""
    return _VARYING.sub("N", name[-200:])
