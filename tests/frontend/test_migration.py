"""The spec inside an artifact of format 1 keeps its meaning."""

import numpy as np
import onnxruntime
import pytest

import compiler
import runtime
from compiler.cli import main
from compiler.diagnostics import SpecError
from compiler.export import export
from compiler.package.migration import from_format_1
from tests.parity.harness import spec

OLD = """\ufeff# rms_norm (the default)
let rms_norm = 0.1
block unit { rms_norm }  # rms_norm
model m {
  input x: f32[4]
  rms_norm: rms_norm ( # nothing
  ); my_rms_norm: rms_norm(rms_norm); rms_norm(eps=1e-3)
  residual { rms_norm() } shortcut { checkpoint { repeat 2 { rms_norm\t<- rms_norm } } }
}"""
NEW = """\ufeff# rms_norm (the default)
let rms_norm = 0.1
block unit { rms_norm(eps=1e-5) }  # rms_norm
model m {
  input x: f32[4]
  rms_norm: rms_norm (eps=1e-5 # nothing
  ); my_rms_norm: rms_norm(rms_norm); rms_norm(eps=1e-3)
  residual { rms_norm(eps=1e-5) } shortcut { checkpoint { repeat 2 { rms_norm(eps=1e-5)\t<- rms_norm } } }
}"""  # noqa: E501


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_only_missing_values_of_eps_are_written(line_end):
    old, new = (text.replace("\n", line_end) for text in (OLD, NEW))
    assert from_format_1(old, "m.tvmnet") == new
    assert from_format_1(new, "m.tvmnet") == new


def test_a_spec_that_is_now_refused_still_exports_and_rebuilds(tmp_path, monkeypatch, capsys):
    source, old = tmp_path / "m.tvmnet", tmp_path / "old"
    source.write_text(spec("x: f32[4]", "rms_norm; dense(3)", loss="nll"))
    with monkeypatch.context() as patch:
        patch.setattr("runtime.artifact.meta.FORMAT_VERSION", 1)
        patch.setattr("compiler.elaborate.objective.find_scores", lambda *_: None)
        compiler.build(source, old)
    weights = runtime.load(old).get_params()
    x = np.full((1, 4), 0.001, np.float32)
    expected = x / np.sqrt(x**2 + 1e-5) @ weights["1.weight"].T + weights["1.bias"]

    assert main(["inspect", str(old)]) == main(["check", str(old)]) == 0
    assert "building it again would be refused" in capsys.readouterr().out
    session = onnxruntime.InferenceSession(export(old, tmp_path / "m.onnx"))
    np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, atol=1e-6)
    with pytest.raises(SpecError, match="raw scores"):
        compiler.build(old, tmp_path / "new")
    new = compiler.build(old, tmp_path / "new", overrides={"loss": "cross_entropy"})
    np.testing.assert_allclose(runtime.load(new).predict(x), expected, atol=1e-6)
