"""llama.cpp through its C interface, taking the best token each time."""

from functools import partial

import llama_cpp
import numpy as np

from benchmarks.job import Call, Job

_CONTEXT = 512


def calls(job: Job) -> list[Call]:
    path = job.settings()["model"].encode()
    model = llama_cpp.llama_model_load_from_file(path, llama_cpp.llama_model_default_params())
    words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    options = llama_cpp.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = _CONTEXT, job.threads, job.threads
    context = llama_cpp.llama_init_from_model(model, options)

    def generate(prompt: list[int], length: int) -> list[int]:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        tokens, fed = [], prompt
        for _ in range(length):
            array = (llama_cpp.llama_token * len(fed))(*fed)
            if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(array, len(fed))):
                raise RuntimeError("llama.cpp could not decode")
            scores = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), (words,))
            fed = [int(scores.argmax())]
            tokens += fed
        return tokens

    return [partial(generate, *batch) for batch in job.batches()]
