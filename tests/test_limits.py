"""Limits that refuse at once, and writes that fail half way."""

import json

import numpy as np
import pytest

import stablab
from stablab import StablabError
from stablab.report.files import load, save
from stablab.study import Study


@pytest.mark.parametrize(
    "options",
    [{"samples": 10**12}, {"shape": {"x": [10**5] * 2}}, {"shape": {"x": [1] * 40}}],
)
def test_limits_refuse_before_any_work(options):
    with pytest.raises(StablabError, match="over the limit"):
        Study.of("f", **options)
    assert Study.of("f", samples=1e10).samples == 10**10


def test_a_huge_step_is_refused(monkeypatch):
    monkeypatch.setattr("stablab.analysis.formula.MAX_STEP_ELEMENTS", 60)
    with pytest.raises(StablabError, match="64 elements, over the limit"):
        stablab.sweep(lambda x: np.sum(x[:, None] * x), dtype="float32")


def test_results_survive_a_full_disk_and_know_their_schema(tmp_path, monkeypatch):
    result = stablab.evaluate("softplus:naive", at={"x": 12}, dtype="float16")
    (path,) = save(result, tmp_path, plot=False)
    for fault, seen in (
        (OSError(28, "No space"), StablabError),
        (KeyboardInterrupt, KeyboardInterrupt),
    ):

        def fail(_, fault=fault):
            raise fault

        with monkeypatch.context() as patch:
            patch.setattr("os.fsync", fail)
            with pytest.raises(seen):
                save(stablab.Result(command="x", environment={}, results=[]), tmp_path, plot=False)
    assert list(tmp_path.iterdir()) == [path]
    path.write_text(json.dumps({**json.loads(path.read_text()), "later": 1}))
    assert load(tmp_path).to_dict() == result.to_dict()
    path.write_text('{"schema": 2}')
    with pytest.raises(StablabError, match="newer stablab"):
        load(path)
