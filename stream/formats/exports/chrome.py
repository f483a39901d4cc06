"""Splits a Chrome trace into its events while it is being written.

A piece is cut at the last place that looks like the gap between two events, and msgspec decodes all that is before
it. If that succeeds, the cut was right. If not, as at the array's end or at damage, the piece goes event by event.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec

from ...store.problems import TOO_DEEP, Damage

MAX_EVENT_BYTES = 4 << 20  # the longest real ones, with Python stacks, are some tens of kB
MAX_HEADER_BYTES = 16 << 20
MAX_FRAME_BYTES = 16 << 10
MAX_DAMAGED_PLACES = 1000
PIECE_BYTES = 128 << 10  # so that its events fit the processor's cache, which is worth a third of the time
CUTS_TRIED = 3
_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*+[\[{]")
_EVENTS = re.compile(rb'"traceEvents"\s*+:\s*+\[')
_MAY_START = re.compile(rb"(?:\xef(?:\xbb\xbf?)?)?\s*+(?:\{|\Z)")
_GAP = re.compile(rb'\}\s*+,\s*+\{\s*+"')
_EVENT_END = re.compile(rb'\}\s*+(?:,\s*+\{\s*+"|\])')
_FRAME = re.compile(rb'"cat"\s*+:\s*+"python_function"')
_BETWEEN = re.compile(r"[\s,]*+")
_GAP_SEARCH_BYTES = 1 << 10
_FAULTS = ValueError, RecursionError
# It skips the NaN and the stray control characters that some writers leave in arguments.
_LENIENT = json.JSONDecoder(strict=False, parse_constant=lambda _: None)
_RAW_EVENTS = msgspec.json.Decoder(list[msgspec.Raw])

E = TypeVar("E")


class EventSplitter(Generic[E]):
    def __init__(self, event: type[E]) -> None:
        self.is_closed = False
        self.around = b""  # the other keys of a trace that is an object
        self.problems: list[tuple[int, str, Damage]] = []
        # Python frames play no part in steps, and PyTorch has written thousands whose names are not escaped.
        self.bad_frames, self.first_bad_frame = 0, (0, "")
        self._decode: Any = msgspec.json.Decoder(list[event], strict=False).decode  # type: ignore[valid-type]
        self.skipped_bytes = 0
        self._batch, self._single_sizes = b"[]", list[int]()  # what the latest events were made from
        self._carry = b""
        self._offset = 0  # of the carry
        self._is_open = self._is_abandoned = self._is_searching = False
        self._awaited = 0  # how long the carry must be before it is looked at again

    @property
    def is_whole(self) -> bool:
        closes = not self.around.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") or self.around.rstrip().endswith(b"}")
        return self._is_abandoned or (self.is_closed and closes)

    def read(self, data: bytes | None) -> Iterator[list[E]]:
        """None means that the file has ended."""
        for start in range(0, len(data), PIECE_BYTES) if data else ():
            assert data
            yield self._read(data[start : start + PIECE_BYTES], final=False)
        if data is None:
            yield self._read(b"", final=True)
            if not (self.is_closed or self._is_abandoned):
                where = "" if self._is_open or not self._carry.strip() else "with no traceEvents"
                where = where or (
                    "inside an event" if self._carry.strip(b", \t\r\n") and self._is_open else "before its events do"
                )
                self._report(len(self._carry), f"the file ends {where}", Damage.TORN_TAIL)
                self.skipped_bytes += len(self._carry)

    def flush(self) -> list[E]:
        """The whole events that are still held back."""
        self._batch, self._single_sizes = b"[]", []
        return self._one_by_one(final=False) if self._is_reading else []

    @property
    def is_between_events(self) -> bool:
        return self._is_reading and not (self._carry or self._is_searching)

    def advance(self, count: int) -> None:
        """That many bytes of whole events will not be fed."""
        self._offset += count

    @property
    def _is_reading(self) -> bool:
        return self._is_open and not (self.is_closed or self._is_abandoned)

    def sizes(self) -> list[int]:
        """The bytes of each event that `read` just gave."""
        return [*map(len, _RAW_EVENTS.decode(self._batch)), *self._single_sizes]

    def refuse(self, cause: str) -> None:
        """Gives up the events that `read` just gave, and all after them."""
        self.skipped_bytes += sum(self.sizes())
        self._abandon(0, cause, Damage.TOO_LARGE)

    def _read(self, data: bytes, final: bool) -> list[E]:
        self._batch, self._single_sizes = b"[]", []
        if self._is_abandoned:
            self.skipped_bytes += len(data)
        elif self.is_closed:
            self.around += data[: max(0, 2 * MAX_HEADER_BYTES - len(self.around))]
        if self.is_closed or self._is_abandoned:
            return []
        self._carry += data
        # Looking at a long event again for each few bytes would take quadratic time.
        if len(self._carry) < self._awaited and not final and b"]" not in data[-64:]:
            return []
        if not (self._is_open or self._open()):
            self._awaited = len(self._carry) * 5 // 4 * (len(self._carry) > PIECE_BYTES)
            return []
        events = [] if self._is_searching or len(self._carry) > MAX_EVENT_BYTES else self._quickly()
        if final or not events or b"]" in self._carry:
            events += self._one_by_one(final)
        self._awaited = min(len(self._carry) * 5 // 4, MAX_EVENT_BYTES) * (len(self._carry) > PIECE_BYTES)
        return events

    def _open(self) -> bool:
        if start := _start_in(self._carry):
            self._is_open, self.around = True, self._carry[:start]
            self._drop(start)
        elif len(self._carry) > MAX_HEADER_BYTES:
            self._abandon(0, f"it has no traceEvents in its first {MAX_HEADER_BYTES >> 20} MiB", Damage.TOO_LARGE)
        elif not _MAY_START.match(self._carry):
            is_wide = b"\0" in self._carry[:4] and self._carry[:4].strip(b"\0")
            cause = (
                "it is not UTF-8: save it as UTF-8"
                if is_wide
                else "it is neither an array of events nor an object with traceEvents"
            )
            self._abandon(0, cause, Damage.UNKNOWN_LAYOUT)
        return self._is_open

    def _quickly(self) -> list[E]:
        data = self._carry
        if b"}" not in data:
            return []
        for gap in _last_gaps(data)[: -CUTS_TRIED - 1 : -1]:
            try:
                batch = b"".join((b"[", memoryview(data)[data.index(b"{") : gap.start() + 1], b"]"))
                events: list[E] = self._decode(batch)
            except _FAULTS:
                continue
            if not data[: data.index(b"{")].strip(b", \t\r\n"):
                self._drop(gap.start() + 1)
                self._batch = batch
                return events
        return []

    def _one_by_one(self, final: bool) -> list[E]:
        # Latin-1 keeps each byte's place.
        data, text, position = self._carry, self._carry.decode("latin-1"), 0
        events: list[E] = []
        while not self._is_abandoned:
            if self._is_searching:
                gap = _GAP.search(data, position)
                resumed = gap.start() + 1 if gap else max(position, len(data) - _GAP_SEARCH_BYTES * (not final))
                self.skipped_bytes += resumed - position
                position, self._is_searching = resumed, not gap
                if not gap:
                    self.is_closed = final and data.rstrip().endswith((b"]", b"]}"))
                    break
            between = _BETWEEN.match(text, position)
            position = between.end() if between else position
            if position == len(data):
                break
            if text[position] == "]":
                self.is_closed, self.around, position = True, self.around + data[position:], len(data)
                break
            try:
                end = _LENIENT.raw_decode(text, position)[1]
            except _FAULTS as error:
                if _may_be_unfinished(error, text) and len(data) - position <= MAX_EVENT_BYTES:
                    break
                frame_end = _end_of_frame(data, position, final)
                if frame_end is None:
                    break
                if frame_end:
                    self._skip_frame(position, frame_end - position, error)
                    position = frame_end
                    continue
                self._skip(position, 1, error, too_large=_may_be_unfinished(error, text))
                position, self._is_searching = position + 1, True
                continue
            if end - position > MAX_EVENT_BYTES:
                self._skip(position, 1, ValueError(), too_large=True)
                position, self._is_searching = position + 1, True
                continue
            try:
                events += self._event(data[position:end])
                self._single_sizes.append(end - position)
            except _FAULTS as error:
                skip = self._skip_frame if _is_frame(data[position:end]) else self._skip
                skip(position, end - position, error)
            position = end
        self._drop(position)
        return events

    def _event(self, data: bytes) -> list[E]:
        try:
            events: list[E] = self._decode(b"[%b]" % data)
        except _FAULTS:
            fields = _LENIENT.decode(data.decode(errors="replace"))
            known = (
                {key: value for key, value in fields.items() if value is not None}
                if isinstance(fields, dict)
                else fields
            )
            events = self._decode(json.dumps([known], ensure_ascii=False).encode(errors="replace"))
        return events

    def _skip(self, position: int, size: int, error: Exception, too_large: bool = False) -> None:
        if len(self.problems) >= MAX_DAMAGED_PLACES:
            cause = f"more than {MAX_DAMAGED_PLACES} events are damaged, and the rest was not read"
            self._abandon(position, cause, Damage.UNKNOWN_LAYOUT)
            return
        self.skipped_bytes += size
        if too_large:
            self._report(position, f"an event is longer than {MAX_EVENT_BYTES >> 20} MiB", Damage.TOO_LARGE)
        elif isinstance(error, RecursionError):
            self._report(position, f"an event is {TOO_DEEP}", Damage.TOO_LARGE)
        else:
            self._report(position, f"this is not a trace event: {_cause_of(error)}", Damage.BAD_TEXT)

    def _skip_frame(self, position: int, size: int, error: Exception) -> None:
        if not self.bad_frames:
            self.first_bad_frame = self._offset + position, _cause_of(error)
        self.bad_frames += 1
        self.skipped_bytes += size

    def _abandon(self, position: int, cause: str, damage: Damage) -> None:
        self._report(position, cause, damage)
        self._is_abandoned = True
        self.skipped_bytes += len(self._carry) - position

    def _report(self, position: int, cause: str, damage: Damage) -> None:
        self.problems.append((self._offset + position, cause, damage))

    def _drop(self, count: int) -> None:
        self._carry, self._offset = self._carry[count:], self._offset + count


def whole_events(data: bytes) -> tuple[int, int, bytes] | None:
    """For bytes from anywhere in a trace: the first and last seeming ends of events, and all between as an array."""
    first, last = _GAP.search(data), _last_gaps(data)[-1:]
    if not (first and last and first.start() < last[0].start()):
        return None
    start, stop = first.start() + 1, last[0].start() + 1
    return start, stop, b"".join((b"[", memoryview(data)[data.index(b"{", start) : stop], b"]"))


def _last_gaps(data: bytes) -> list[re.Match[bytes]]:
    searched = _GAP_SEARCH_BYTES
    while not (gaps := list(_GAP.finditer(data, max(0, len(data) - searched)))) and searched < len(data):
        searched *= 8
    return gaps


def _start_in(data: bytes) -> int | None:
    """Where the array of events has been opened."""
    start = _START.match(data)
    if start and start[0].endswith(b"{"):
        start = _EVENTS.search(data, start.end())
    return start.end() if start else None


def _end_of_frame(data: bytes, position: int, final: bool) -> int | None:
    """Where the damaged event at `position` ends, if it is a Python frame. Otherwise 0, or None if more must come."""
    stop = position + MAX_FRAME_BYTES
    # The name comes before the time, and may hold anything.
    time = data.find(b'"ts"', position, stop)
    end = _EVENT_END.search(data, time, stop) if time >= 0 else None
    if end:
        return end.start() + 1 if _is_frame(data[position : end.start() + 1]) else 0
    # An event with no time, at the end of the trace, must not keep the trace open.
    return 0 if final or len(data) >= stop or _GAP.search(data, position) else None


def _is_frame(event: bytes) -> bool:
    return bool(_FRAME.search(event)) and event.count(b'"ph"') == 1


def _cause_of(error: Exception) -> str:
    return error.msg if isinstance(error, json.JSONDecodeError) else str(error).replace("$[0]", "")


def _may_be_unfinished(error: Exception, text: str) -> bool:
    """A string runs to the end, or the fault is in the last few characters, as in half a number or word."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or error.pos >= len(text) - len("-Infinity")
    )
