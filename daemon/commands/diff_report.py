"""`diff` on a terminal."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from ...stream.costs.comparison import Change, Comparison, Summary
from ...stream.costs.totals import left_out_text
from ...stream.wording import counted, spell
from ..system.safe_text import printable
from . import terminal

_TITLES = {
    "phases": "Phase",
    "op_types": "Op type",
    "collectives": "Collective",
    "launching_ops": "Launching op",
    "host_ranges": "Host range",
    "ranks": "Compute of",
}
_UNITS = {
    "step": "Times are means for one step of one rank. Noise is the standard deviation between a rank's steps.",
    "capture": "There are no step marks, so times are those of a whole capture, and noise is between captures.",
    "call": "Only one side has step marks, so times are means for one call.",
}


def print_comparison(found: Comparison, paths: Sequence[str], top: int) -> None:
    console = terminal.console()

    def line(text: str, style: str = "") -> None:
        console.print(Text(printable(text), style), soft_wrap=True)

    for name, path, side in zip("AB", paths, (found.a, found.b), strict=True):
        line(f"{name}: {path} ({_contents(side)})")
    tables = {title: getattr(found, name) for name, title in _TITLES.items()}
    if any(tables.values()) or (found.step and found.step.change_ns):
        line(_UNITS[found.per], "dim")
        if found.step:
            line("")
            line(_headline(found.step, found.per), "bold")
    elif found.step or any(rows is not None for rows in tables.values()):
        line("No differences.", "bold")
    else:
        line("Nothing could be compared.", "bold")
    for title, rows in tables.items():
        if rows:
            line("")
            console.print(_table(title, _shown(rows, top)))
            if 0 < top < len(rows):
                line(f"and {len(rows) - top:,} more; --top 0 shows all", "dim")
    reasons: dict[str, list[str]] = {}
    for gap in found.not_compared:
        reasons.setdefault(gap.why, []).append("step time" if gap.what == "step" else gap.what.replace("_", " "))
    remarks = [f"Not compared: {', '.join(what)}. {why[0].upper()}{why[1:]}." for why, what in reasons.items()]
    if found.step and found.unfit_for_gate:
        remarks.append(f"The times do not show which is slower: {found.unfit_for_gate}.")
    if remarks or found.notes:
        line("")
    for remark in remarks + found.notes:
        line(remark)


def _shown(rows: Sequence[Change], top: int) -> list[Change]:
    """Large swings of noisy figures must not crowd out a real change."""
    kept = sorted(range(len(rows)), key=lambda place: rows[place].beyond_noise is False)[: top or None]
    return [rows[place] for place in sorted(kept)]


def _contents(side: Summary) -> str:
    steps = counted(side.steps, "step" if side.marked or not side.steps else "span")
    text = f"{steps} on {counted(side.ranks, 'rank')}"
    return f"{text}; left out: {left_out_text(side.left_out)}" if side.left_out else text


def _headline(step: Change, per: str) -> str:
    a, b = (
        spell(ns) + ("" if noise is None else f" ± {spell(noise)}")
        for ns, noise in ((step.a_ns, step.a_noise_ns), (step.b_ns, step.b_noise_ns))
    )
    noise = {True: "beyond the noise", False: "within the noise", None: "noise unknown"}
    change = f"+{spell(step.change_ns)}" if step.change_ns > 0 else spell(step.change_ns)
    return f"{per.capitalize()} time: {a} in A, {b} in B: {change} ({_share(step)}), {noise[step.beyond_noise]}"


def _share(change: Change) -> str:
    return "new" if change.change_share is None else f"{change.change_share:+.1%}"


def _table(title: str, rows: Sequence[Change]) -> Table:
    table, has_calls = terminal.table(), any(row.a_calls is not None for row in rows)
    in_ms = max(max(row.a_ns, row.b_ns) for row in rows) >= 10**6
    unit, scale = ("ms", 1e6) if in_ms else ("us", 1e3)
    table.add_column(title, overflow="fold")
    headings = [f"A {unit}", f"B {unit}", "Change", "%", "Noise A", "Noise B"]
    if has_calls:
        headings.append("Calls")
    for heading in (*headings, ""):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        calls = dict.fromkeys(f"{each or 0:,.1f}".removesuffix(".0") for each in (row.a_calls, row.b_calls))
        table.add_row(
            Text(printable(row.name)),
            *(f"{ns / scale:,.3f}" for ns in (row.a_ns, row.b_ns)),
            f"{row.change_ns / scale:+,.3f}",
            "gone" if row.a_calls and not row.b_calls else _share(row),
            *("?" if noise is None else f"{noise / scale:,.3f}" for noise in (row.a_noise_ns, row.b_noise_ns)),
            *([" > ".join(calls)] if has_calls else []),
            "noise" if row.beyond_noise is False else "",
            style="dim" if row.beyond_noise is False else None,
        )
    return table
