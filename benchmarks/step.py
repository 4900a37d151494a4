"""Times a training step beside PyTorch, torch.compile and JAX."""

from argparse import Namespace

from benchmarks import command
from benchmarks.comparison import add_arguments, compare, entries, summarize
from benchmarks.contest import Conditions


def measure(options: Namespace, conditions: Conditions) -> command.Report:
    comparisons = [compare(entry, options.only, conditions, "step") for entry in entries(options)]
    return summarize(comparisons, options.only)


if __name__ == "__main__":
    parser = command.parser_for(__doc__)
    add_arguments(
        parser,
        ["eager", "eager-nhwc", "compile", "jax"],
        ["compile-nchw", "eager-checkpoint", "tvmnet-f32"],
    )
    command.run(parser, measure)
