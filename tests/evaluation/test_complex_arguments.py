"""Complex arguments: from flags, files and recorded calls, to witnesses and back."""

import json
import shlex

import numpy as np
import pytest
from checks import row_of

import stablab
from stablab.cli import main
from stablab.errors import StablabError
from stablab.evaluation.stored import loaded
from stablab.formats import FLOAT32
from stablab.inputs import literals

SOURCE = """
import numpy as np

def modulus(z):
    return np.sqrt(z.real**2 + z.imag**2)
"""
SINGLE = {"dtype": "float32", "grad": False}
LARGE = np.array([3 + 4j, 5 - 12j]) * 2.0**70


@pytest.fixture
def modulus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "moduli.py").write_text(SOURCE)
    return "moduli.py:modulus"


def test_a_literal_reads_back_with_its_signed_zeros_and_infinities():
    values = np.array([complex(-0.0, -0.0), complex(np.inf, -2), complex(0, np.nan), 0.5 - 1e10j])
    again = np.array(literals.parse(literals.write(values, FLOAT32)))
    assert again.tobytes() == values.tobytes()


@pytest.mark.parametrize("source", ["at", "file", "data", "inputs"])
def test_complex_values_need_no_domain(modulus, source):
    np.save("z.npy", LARGE)
    options = {
        "at": {"at": {"z": LARGE}},
        "file": {"at": {"z": "@z.npy"}},
        "data": {"data": {"z": LARGE[None]}},
        "inputs": {"inputs": lambda rng: {"z": LARGE}, "samples": 2},
    }
    row = row_of(stablab.sweep(modulus, **options[source], **SINGLE))
    assert (row.verdict, [float(x) / 2**70 for x in row.witness.exact]) == ("unstable", [5, 13])
    assert loaded(row.witness.inputs["z"]).tolist() == [[z.real, z.imag] for z in LARGE]


def test_a_real_value_takes_the_stated_domain():
    found = stablab.evaluate(np.sqrt, at={"x": -4}, domain={"x": "complex"}, **SINGLE)
    assert [*map(float, row_of(found).witness.exact)] == [0, 2]
    with pytest.raises(StablabError, match="x is complex, but --domain says positive"):
        stablab.evaluate(np.sqrt, at={"x": 1j}, domain={"x": "positive"})


def test_no_half_format_is_a_default_for_a_complex_argument():
    result = stablab.evaluate(np.exp, at={"x": 1j}, grad=False)
    assert ([row.dtype for row in result.results], result.notes) == (["float32", "float64"], [])


def test_a_drawn_witness_keeps_to_the_flags_and_is_reproduced(modulus, capsys):
    options = {"domain": {"z": "complex"}, "shape": {"z": 3}, "assume": "abs(z) < 1e-24"}
    result = stablab.sweep(modulus, dtype="float16,float32", grad=False, samples=200, **options)
    (row,) = result.results
    assert "float16 is skipped" in result.notes[0]
    assert row.verdict == "unstable"
    assert np.array(row.witness.inputs["z"], complex).shape == (3,)
    assert abs(np.array(row.witness.inputs["z"], complex)).max() < 1e-24
    with pytest.raises(SystemExit):
        main([*shlex.split(row.reproduce)[1:], "--json"])
    again = json.loads(capsys.readouterr().out)["results"][0]["witness"]
    assert (again["inputs"], again["exact"]) == (row.witness.inputs, row.witness.exact)


@pytest.mark.filterwarnings("ignore:overflow")
def test_recorded_calls_give_complex_typical_inputs(modulus, monkeypatch):
    monkeypatch.syspath_prepend(".")
    with stablab.record(out="calls"):
        __import__("moduli").modulus(LARGE.astype(np.complex64) / 32)
    row = row_of(stablab.sweep(modulus, calls="calls", samples=64, **SINGLE))
    assert (row.verdict, row.reach) == ("unstable", "typical")
    assert set(map(complex, row.witness.inputs["z"])) <= set(LARGE / 32)


def test_a_function_that_refuses_real_numbers_gets_complex_ones():
    torch = pytest.importorskip("torch")

    def weighted(z, weight):
        return torch.view_as_real(z) * weight.clamp(min=0)[..., None]

    inputs = row_of(stablab.sweep(weighted, samples=16, **SINGLE)).witness.inputs
    assert [type(inputs[name][0]) for name in ("z", "weight")] == [str, float]
