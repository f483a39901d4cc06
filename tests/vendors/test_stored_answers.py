"""A stored answer is given only for the very input that the vendor's tool saw."""

import pytest

from support import stored_answers
from support.files import append

VARIABLE = "STEPWATCH_SOME_TOOL"


@stored_answers.stored(VARIABLE)
def size_of(tool, folder):
    return (folder / "log").stat().st_size


@stored_answers.stored(VARIABLE)
def path_of(tool, folder):
    return str(folder)


@pytest.fixture
def folder(request, monkeypatch, tmp_path):
    """An input, during a refresh of an empty store."""
    monkeypatch.setattr(stored_answers, "FOLDER", tmp_path / "store")
    monkeypatch.setattr(request.config.option, "refresh_answers", True)
    monkeypatch.setenv(VARIABLE, "/opt/vendor/tool")
    append(tmp_path / "input/log", b"abc")
    return tmp_path / "input"


def test_a_changed_input_fails_and_says_how_to_refresh(folder, monkeypatch):
    assert size_of(folder) == 3
    monkeypatch.delenv(VARIABLE)
    assert size_of(folder) == 3
    (folder / "log").write_bytes(b"abd")
    with pytest.raises(pytest.fail.Exception, match="tests/run --refresh-answers"):
        size_of(folder)


def test_an_answer_that_holds_a_local_path_is_refused(folder):
    with pytest.raises(AssertionError, match="of this machine"):
        path_of(folder)


def test_nothing_is_stored_by_a_test_of_real_captures(captures, folder):
    assert size_of(folder) == 3
    assert not stored_answers.FOLDER.exists()
