"""The spec for texts that come with no published model: a convolution over learned tokens."""

from __future__ import annotations

from math import ceil

from compiler.starter.network import Course, Written, usual_holdout, write_network
from compiler.starter.request import Request
from compiler.starter.settings import choose_epochs
from compiler.starter.tasks import describe_texts, require_texts, supervised_task
from runtime.data import Options, vocabulary
from runtime.data.survey import survey

# The constants are empirical.
_MOST_MEASURED = 50_000  # samples, evenly spaced
_MOST_TOKENS, _TOKEN_STEP = 8000, 500
_LEAST_CONTEXT, _MOST_CONTEXT = 64, 512
_TOKENS_TRAINED_ON = 2_500_000  # over all epochs, which sets the time that it takes
_LEAST_EPOCHS, _MOST_EPOCHS = 4, 30


def write_texts(request: Request) -> Written:
    assert request.data
    options = Options(columns=request.columns, **request.table)
    found = survey(request.data, request.label, request.ignore, options)
    require_texts(found, request)
    task = supervised_task(request, found)

    # Only for the sizes: training learns its own vocabulary, without the texts that it holds out.
    columns = [cells[:: ceil(found.samples / _MOST_MEASURED)] for cells in found.texts.values()]
    tokenizer = vocabulary.learn([text for cells in columns for text in cells], _MOST_TOKENS)
    tokens = ceil(tokenizer.library.get_vocab_size() / _TOKEN_STEP) * _TOKEN_STEP
    samples = list(zip(*columns, strict=True)) if task.reads_pairs else columns[0]
    measured = tokenizer.encode(samples, _MOST_CONTEXT)
    longest = int(measured.lengths.max())
    context = max(_LEAST_CONTEXT, 1 << (longest - 1).bit_length())
    cut = f"{100 * measured.cut / len(samples):.3g}% of the texts are cut"
    reason = cut if measured.cut else f"the longest text has {longest}"

    per_epoch = found.samples * float(measured.lengths.mean())
    epochs = choose_epochs(_TOKENS_TRAINED_ON / per_epoch, _LEAST_EPOCHS, _MOST_EPOCHS)
    batch = 64 if found.samples >= 4000 else 32 if found.samples >= 1000 else 16
    choices = {
        "task": f"{task.name}: {task.reason}",
        "data": describe_texts(found),
        "tokens": f"up to {tokens:,} words and parts of words, learned from the training texts",
        "context": f"{context} tokens: {reason}",
        "network": "a convolution over the tokens; a published model, with --from, does better",
    }
    course = Course(batch, epochs, 4e-3, usual_holdout(found.samples), decay=0.1)
    loss = "mse" if task.name == "regress" else "cross_entropy(label_smoothing=0.1)"
    sizes = {"tokens": tokens, "context": context, "reason": reason}
    return write_network("texts", request, choices, course, loss, found=found, task=task, **sizes)
