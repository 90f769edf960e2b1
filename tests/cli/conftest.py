from dataclasses import dataclass

import pytest

from bayes_kfam.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def succeeds(run):
    def succeeds(*words):
        outcome = run(*words)
        assert outcome.status == 0, outcome.err
        return outcome

    return succeeds


@pytest.fixture
def fails(run):
    """Gives the message of a command that must fail with one line and no result."""

    def fails(*words):
        outcome = run(*words)
        assert outcome.status != 0
        assert outcome.out == ""
        assert outcome.err.startswith("bayes-kfam: error: ")
        assert outcome.err.count("\n") == 1
        return outcome.err

    return fails
