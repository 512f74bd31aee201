import pytest


@pytest.fixture(autouse=True)
def saves_nothing_in_the_checkout(monkeypatch, tmp_path_factory):
    monkeypatch.setattr("stablab.cli.answers.RESULTS", tmp_path_factory.getbasetemp() / "results")
