"""Decimal marks and encodings of tables that a spreadsheet has saved."""

import pytest

from stepwatch.stream.formats.common.csv_text import BATCH_ROWS
from support.exported_job import read
from support.exports import KERNELS


def table(folder, durations, start_decimals=""):
    rows = (f"Add;{1_750_000_000_000_000 + n * 10**7}{start_decimals};{text}\n" for n, text in enumerate(durations))
    (folder / "kernel_details.csv").write_text("Name;Start Time(us);Duration(us)\n" + "".join(rows))
    steps, manifest = read(folder)
    return steps.get(None), manifest.problems


@pytest.mark.parametrize(
    ("clear", "unclear", "clear_ns", "unclear_ns"),
    [
        ("2,5", "1.234", 2500, 1_234_000),
        ("2,5", "1,234", 2500, 1234),
        ("2.5", "1.234", 2500, 1234),
        ("1.000.000", "1.234", 10**9, 1_234_000),
        ("1.234,5", "1,234", 1_234_500, 1234),
        ("1,234.5", "1.234", 1_234_500, 1234),
        ("2.5", "1,234", 2500, 1_234_000),
    ],
)
@pytest.mark.parametrize("is_last", [False, True])
def test_one_clear_number_decides_for_the_whole_file(clear, unclear, clear_ns, unclear_ns, is_last, tmp_path):
    durations = [clear, *[unclear] * (BATCH_ROWS + 5)]
    span, problems = table(tmp_path, durations[::-1] if is_last else durations)
    assert (span.compute_ns, problems) == (clear_ns + (BATCH_ROWS + 5) * unclear_ns, [])


@pytest.mark.parametrize(
    "durations", [["7", "1.234"], ["7", "1,234"], ["2,5", "1.234", "2.5"], ["2.5", "1,234", "2,5"]]
)
def test_an_ambiguous_number_is_named_with_its_line_and_the_fix(durations, tmp_path):
    span, (problem,) = table(tmp_path, durations)
    assert problem.cause.startswith(f"line 3: Duration(us) is {durations[1]}, and the file does not show")
    assert problem.cause.endswith("save it with one decimal mark and no thousands separators")
    assert not span.complete


def test_moments_that_a_spreadsheet_kept_as_text_may_have_points_beside_decimal_commas(tmp_path):
    span, problems = table(tmp_path, ["2,5", "1,234"], start_decimals=".125")
    assert (span.compute_ns, problems) == (3734, [])


@pytest.mark.parametrize("name", ["kernel_details.csv", "operator_details.csv"])
@pytest.mark.parametrize(("encoding", "word"), [("gbk", "矩阵乘"), ("cp1252", "Größe")])
def test_a_table_that_is_not_utf8_is_named_with_its_line(name, encoding, word, tmp_path):
    (tmp_path / "kernel_details.csv").write_text(KERNELS)
    (tmp_path / name).write_text(KERNELS.replace("4,Gelu", f"4,{word}"), encoding)
    (problem,) = read(tmp_path)[1].problems
    assert (problem.file, problem.cause) == (name, "line 4: it is not UTF-8 text: save it as UTF-8")


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("10.500", '"1,000.5"'),
        lambda text: text.replace("10.500", "1\u00a0000.5"),
        lambda text: text.replace("10.500", "1000.5") + "Total,,,,,1040.5\n",
    ],
)
def test_thousands_separators_and_a_row_of_sums_change_nothing(change, tmp_path):
    (tmp_path / "kernel_details.csv").write_text(change(KERNELS.replace("00100.", "02100.")))
    steps, manifest = read(tmp_path)
    assert (steps[4].compute_ns, manifest.problems) == (1_020_500, [])
