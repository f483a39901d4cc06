"""Compares one of our tables with the vendor's, value by value."""

from decimal import Decimal, InvalidOperation

ROUNDING = Decimal("0.0011")  # of a figure with three decimals


def differences(ours, theirs, key=None, ignore=()):
    """Rows are matched in order, or by `key`. Every one of the vendor's columns is compared; times may be 1 us off."""
    if key:
        ours, theirs = sorted(ours, key=key), sorted(theirs, key=key)
    if len(ours) != len(theirs) or not theirs:
        return [f"{len(ours)} rows, where the vendor has {len(theirs)}"]
    return [
        f"row {place}, {column}: {own.get(column)!r}, where the vendor has {value!r}"
        for place, (own, their) in enumerate(zip(ours, theirs, strict=True))
        for column, value in their.items()
        if column not in ignore and not _same(own.get(column), value, column)
    ]


def _same(ours, theirs, column):
    # Some of the captures have had their line ends changed.
    if ours is None or ours.replace("\r", "").strip() == theirs.replace("\r", "").strip():
        return ours is not None
    try:
        off, size = abs(Decimal(ours) - Decimal(theirs)), abs(Decimal(theirs))
    except InvalidOperation:
        return False
    is_time = "(us)" in column or column.startswith(("Comput", "Communication", "Overlapped", "Free", "Stage", "Prep"))
    return off <= (1 if is_time else max(ROUNDING, size / 10**5) if column == "Variance" else ROUNDING)
