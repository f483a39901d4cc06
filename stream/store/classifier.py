"""Which phase a kernel or collective counts toward. The vendor's tables keep the vendor's own view."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from .op_types import name_hash

_POINT_TO_POINT = re.compile(
    r"(hcom_|Hcom|hccl_?|nccl)?(send|receive|recv|\w*SendRecv)(_|-op|$|AicpuKernel|AivKernel)", re.IGNORECASE
)
_COMMUNICATION = re.compile(r"nccl|msccl|cross_device_reduce|MoeDistribute(Dispatch|Combine)", re.IGNORECASE)


class Classifier:
    def __init__(self, not_pipeline_groups: Collection[str] = (), communication_kernels: Collection[str] = ()) -> None:
        hashes = {str(name_hash(group)) for group in not_pipeline_groups if not group.isdecimal()}
        self._not_pipeline = {*not_pipeline_groups, *hashes}
        self._patterns = [f"*{pattern.lower()}*" for pattern in communication_kernels]

    def communicates(self, name: str) -> bool:
        """Whether a kernel exchanges data with other devices, and so spends its time waiting for them."""
        if _COMMUNICATION.search(name):
            return True
        return any(fnmatchcase(name.lower(), pattern) for pattern in self._patterns)

    def is_pipeline(self, name: str, group: str) -> bool:
        """Whether a collective counts as bubble. An export may give only the last three digits of its group's id."""
        if not _POINT_TO_POINT.match(name.rpartition("/")[2]):
            return False
        if len(group) == 3:
            return not any(each.endswith(group) for each in self._not_pipeline)
        return group not in self._not_pipeline
