"""The `pretrained` and `data` sections, and strings that hold any text."""

from hypothesis import given, settings
from hypothesis import strategies as st

from compiler.elaborate import read_network
from compiler.layers.arguments import show
from compiler.package.metadata import describe
from compiler.syntax import format_ast, parse

MODEL = "model m { input x: f32[4]; dense(2) }\n"
SECTIONS = """
let share = 0.25
pretrained { source = "owner/name"; revision = "abc" }
data
{
  label = "kind"; ignore = "id"; columns = ["a", "b"]
  holdout = share; resize = [8, 6]
}
"""


def test_meta_has_the_settings_that_are_given():
    meta = describe(read_network(MODEL + SECTIONS))
    assert meta["pretrained"].items() >= {"source": "owner/name", "revision": "abc"}.items()
    assert meta["data"] == {
        "label": "kind",
        "ignore": ["id"],
        "columns": ["a", "b"],
        "holdout": 0.25,
        "resize": [8, 6],
    }
    assert "data\n  bind label" in format_ast(parse(SECTIONS))
    plain = describe(read_network(MODEL))
    assert plain["pretrained"] is None and plain["data"] == {}


def test_overrides_reach_the_sections_or_add_them():
    overrides = {"data.label": '"other"', "pretrained.source": '"./folder"'}
    for spec in (MODEL, MODEL + SECTIONS):
        network = read_network(spec, overrides=overrides)
        assert (network.data.label, network.pretrained.source) == ("other", "./folder")


def test_their_names_stay_free():
    spec = """
    let data = 3; let e = data
    block pretrained(n) { data: dense(n) }
    model data { input pretrained: f32[data]; pretrained(e) }
    """
    assert list(read_network(spec).parameters) == ["0.data.weight", "0.data.bias"]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text(st.sampled_from("\"'\\\n\r\t#{}e é\u2028\x7f\x00\U0001f600\U000e0001")))
def test_any_text_can_be_written_as_a_string(text):
    assert read_network(f"{MODEL}data {{ label = {show(text)} }}").data.label == text
