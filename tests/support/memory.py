"""Encoders of the memory and Python stack files."""

import struct
from typing import NamedTuple

from support.files import anchor

MB = 1 << 20
START_NS = 1_780_000_000_000_000_000
START_TICKS = 5_000_000_000
CLOCK = anchor(100, START_TICKS, START_NS)
ALLOCATE, RELEASE, REUSE = range(3)
CALL, RETURN, C_CALL, C_RETURN = range(4)
TORCH_MEMORY, MINDSPORE_MEMORY = "FRAMEWORK/torch.memory_usage", "FRAMEWORK/mindspore.memory_usage"
MINDSPORE_TOTALS = "FRAMEWORK/cpu_ms_memory_record_0.txt"
TORCH_LAYOUTS = "7.1", "6.0", "6.0.rc2", "6.0.rc1", "5.0"


def ticks(us):
    """What the counter of CLOCK reads so long after the start."""
    return START_TICKS + us * 100


def tlv(kind, value):
    return struct.pack("<HI", kind, len(value)) + value


class Block(NamedTuple):
    """One record of an allocator. A release has the size of its block too."""

    time: int
    action: int
    address: int
    size: int
    allocated: int
    reserved: int = 64 * MB
    thread: int = 1
    process: int = 1
    name: str = ""
    device: int = 0
    stream: int = 7
    device_type: int = 20
    is_workspace: bool = False
    is_external: bool = False

    def torch(self, layout="7.1"):
        size = -self.size if self.action else self.size
        head = struct.pack("<5q", self.address, self.time, size, self.allocated, self.reserved)
        totals = b"" if layout == "5.0" else struct.pack("<2q", self.allocated + MB, self.stream)
        flags = {
            "7.1": (self.is_workspace, self.action, self.is_external),
            "6.0.rc1": (self.action,),
            "5.0": (),
        }.get(layout, (self.action, self.is_external))
        tail = bytes((self.device_type, self.device, *flags)) + struct.pack("<2Q", self.thread, self.process)
        return tlv(3 if layout in ("7.1", "6.0") else 1, head + totals + tail)

    def mindspore(self, record_type=13, name_type=13):
        size = 2**64 - 1 if self.action else self.size
        totals = self.allocated, 2 * self.allocated, self.reserved, 0, 0
        place = self.device, self.thread, self.process, self.time, self.address
        fixed = struct.pack("<i11QI4B", *place, size, *totals, self.stream, 3, 0, 0, 1, 2)
        return tlv(record_type, fixed + tlv(name_type, self.name.encode()))

    def ge(self, name_hash):
        size = -self.size if self.action else self.size
        header = struct.pack("<HHIIIQ", 0x5A5A, 10000, 6, self.thread, 48, self.time)
        body = struct.pack("<QqQQQII", self.address, size, name_hash, self.allocated, self.reserved, self.device, 0)
        return (header + body).ljust(256, b"\0")


def mindspore_totals(rows):
    header = "Timestamp(ns),Total Allocated(Byte),Total Reserved(Byte),Total Active(Byte)\n"
    return (header + "".join(",".join(map(str, row)) + "\n" for row in rows)).encode()


def driver_sample(us, is_device, hbm, ddr=0, version="1.0"):
    return struct.pack("<IIQQQ", *((us % 2**32, is_device, 0) if version == "1.0" else (0, is_device, us)), ddr, hbm)


def module_sample(module, time, reserved):
    return struct.pack("<IIQQ", module, 0, time, reserved)


def queue_mark(time, category, correlation, thread, name):
    return tlv(2, struct.pack("<q4Q", time, category, correlation, thread, 1) + tlv(1, name.encode()))


def stack_files(edges, layout="6.0"):
    """From `(ticks, thread, tag, name)`. A module's name is its class, ######, and its identity."""
    folder = "FRAMEWORK/torch.python_"
    if layout == "6.0.rc2":
        calls, modules = [], []
        for place, (time, thread, tag, name) in enumerate(edges):
            kind, is_module, identity = name.partition("######")
            calls.append(
                tlv(1, struct.pack("<3QB", time, thread, 1, tag) + tlv(2, b"call" if is_module else name.encode()))
            )
            if is_module:
                fields = tlv(2, identity.encode()) + tlv(3, kind.encode())
                modules.append(tlv(1, struct.pack("<3Q", place, thread, 1) + fields))
        return {f"{folder}func_call": b"".join(calls), f"{folder}module_call": b"".join(modules)}
    keys = {name: 2**64 - 1 - 977 * place for place, name in enumerate(dict.fromkeys(edge[3] for edge in edges))}
    record, field = (4, 1) if layout == "6.0" else (1, 2)
    calls = (struct.pack("<4QB", time, thread, 1, keys[name], tag) for time, thread, tag, name in edges)
    names = (tlv(record, struct.pack("<Q", key) + tlv(field, name.encode())) for name, key in keys.items() if name)
    return {f"{folder}tracer_func": b"".join(calls), f"{folder}tracer_hash": b"".join(names)}
