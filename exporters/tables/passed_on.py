"""The vendor's own tables, where the capture no longer has what they were made from."""

import csv
import io
import shutil
from collections.abc import Iterator
from itertools import islice

from ...stream.formats.common.unzip import plain_name
from ...stream.formats.exports.summaries import SUMMARIES
from ...stream.formats.file_format import File
from ..writing.output import Output, as_text

BATCH_ROWS = 8192


def pass_on(output: Output) -> Iterator[None]:
    files = output.store.extras.get(SUMMARIES)
    # They cannot be cut down to some steps.
    has_all = not output.options.steps or 0 < len(output.steps(None)) == output.engine.step_count
    for file in files if isinstance(files, list) and has_all else ():
        name = plain_name(file.name).rpartition("/")[2].lower()
        if name in output.written or not output.options.has_file(name.partition(".")[0].removesuffix("_matrix")):
            continue
        if name.endswith(".csv"):
            yield from copy_table(output, file, name)
        else:
            with file.open() as original, output.open(name) as copy:
                shutil.copyfileobj(original, copy)


def copy_table(output: Output, file: File, name: str) -> Iterator[None]:
    with io.TextIOWrapper(file.open(), "utf-8-sig", "replace", newline="") as original, output.text(name) as copy:
        rows, writer = csv.reader(original), csv.writer(copy)
        try:
            while batch := list(islice(rows, BATCH_ROWS)):
                writer.writerows([cell if _is_number(cell) else as_text(cell) for cell in row] for row in batch)
                yield
        except csv.Error as error:
            writer.writerow([f"The rest of {name} cannot be read: line {rows.line_num}: {error}"])


def _is_number(text: str) -> bool:
    return text.lstrip("-").replace(".", "", 1).strip().isdecimal() and text.count("-") <= 1
