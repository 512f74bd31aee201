import pytest


@pytest.fixture(autouse=True)
def saves_nothing_in_the_checkout(monkeypatch, tmp_path_factory):
    monkeypatch.chdir(tmp_path_factory.mktemp("working"))
