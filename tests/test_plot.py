import sys
from xml.etree import ElementTree

import pytest

from jaxspec.bench.plot import check, plot

CASE = {"device": "H100", "shape": "$8_b^$", "drafter": "none", "depth": 0, "batch": 1, "context": 1024}
OURS = CASE | {"kernels": "pallas", "quantization": None, "batch_invariant": False, "step_ms": 5.0, "floor_ms": 4.0}
ROWS = [
    OURS,
    OURS | {"case": "prefill", "step_ms": 200.0, "floor_ms": 140.0},
    CASE | {"engine": "torch", "step_ms": 8.0},
    CASE | {"engine": "torch", "batch": 2, "step_ms": 9.0},
]


def test_other_engines_use_the_floor_of_the_same_case_and_names_are_not_read_as_math(tmp_path):
    pytest.importorskip("matplotlib")
    plot(ROWS, tmp_path / "steps.png")
    plot(ROWS, tmp_path / "steps.svg")
    assert (tmp_path / "steps.png").read_bytes().startswith(b"\x89PNG")
    texts = [element.text for element in ElementTree.parse(tmp_path / "steps.svg").findall(".//{*}text")]
    notes = [text for text in texts if " ms" in text]
    assert notes == ["5.00 ms, 80%", "8.00 ms, 50%", "200.00 ms, 70%", "9.00 ms, no floor"]
    assert {"H100: random weights, synthetic acceptance", "$8_b^$, context 1024", "torch, plain, batch 2"} <= set(texts)


@pytest.mark.parametrize(
    ("name", "message"), [("a.gif", ".png or .svg"), ("missing/a.svg", "no folder"), ("a.svg", "extra `plot`")]
)
def test_an_unusable_path_or_missing_matplotlib_is_refused_before_the_benchmark(tmp_path, monkeypatch, name, message):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ValueError, match=message):
        check(tmp_path / name)
