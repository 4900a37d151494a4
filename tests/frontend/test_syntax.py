import pytest

from compiler.diagnostics import SpecError
from compiler.syntax import decode, format_ast, parse, parse_override

CONSTRUCTS = {
    "expressions": """
        let precedence = 1 + 2 * -width // (3 - 4) / 5
        let numbers = [1, 1.5, .5, 1e-3, -2, 1_000,
                       512 KiB, 28MiB,  # a comment inside a list
        ]
        let others = [true, false, "a # b", 'same', dim(in, -1)]
    """,
    "blocks": """
        block bare { relu }
        block unit(channels, stride = 1,) {
          conv: conv2d(channels, kernel=[3, 1],
                       stride=stride); relu()
        }
    """,
    "statements": """
        model m
        {
          input tokens: i32[..64]; input scale: f32[]
          a: { relu;; tanh }
          repeat n - 1 { residual { unit } }
          b: residual { unit } shortcut { dense(4) } <- a
          checkpoint { checkpoint(segments=[0, 2], last=true) {} }
          add <- a, b
        }
    """,
    "train": """
        train { batch = 32; loss = mse
                optimizer = adam(lr=1e-3) }
    """,
    "unreserved": """
        let model = 1; let repeat = train
        block input_stage(let, block = 2) {
          shortcut: dense(let); input: relu; residual: relu; repeat: relu; checkpoint: relu
          repeater <- shortcut, input
        }
    """,
}
SPEC = "# Größe\nmodel m {\n  input x: f32[4]\n  dense(2)  # out\n}\n"


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_syntax_tree(name, golden):
    golden(f"ast/{name}.txt", format_ast(parse(CONSTRUCTS[name])))


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_as_editors_save_it(encoding, newline):
    def saved(text):
        return decode(text.replace("\n", newline).encode(encoding))

    assert format_ast(parse(saved(SPEC))) == format_ast(parse(SPEC))
    with pytest.raises(SpecError, match="<spec>:4:10"):
        parse(saved(SPEC.replace("(2)", "(2?)")))


def test_text_with_a_byte_order_mark_and_pasted_spaces():
    pasted = "\ufeff" + SPEC.replace(" ", "\u00a0").rstrip()
    assert format_ast(parse(pasted)) == format_ast(parse(SPEC))


@pytest.mark.parametrize(
    ("written", "size"),
    [("512 KiB", 2**19), ("28MiB", 28 * 2**20), ("1.5 GiB", 3 * 2**29), ("2MB", 2e6), ("7B", 7)],
)
def test_sizes_are_bytes(written, size):
    assert parse_override("memory", written).value == size


def test_an_override_with_half_a_unit_lists_the_units():
    with pytest.raises(SpecError, match=r"(?s)the end of the value, found `M`.*unit is B, KiB"):
        parse_override("memory", "40M")
