"""A tiny tokenizer of BERT's kind, and texts in its words."""

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

WORDS = ["good", "day", "card", "my", "where", "is", "the", "a", "lost", "money", "why", "not"]


def library():
    tokens = ["[UNK]", "[CLS]", "[SEP]", *WORDS, *'",?']
    tokenizer = Tokenizer(models.WordLevel({one: i for i, one in enumerate(tokens)}, "[UNK]"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return tokenizer


def sentences(count, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, length)) for length in random.integers(3, 14, count)]
