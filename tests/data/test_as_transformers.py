"""Tokens and pixels are those that Transformers gives."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from PIL import Image
from tokenizers import processors
from transformers import ConvNextImageProcessorPil, PreTrainedTokenizerFast, ViTImageProcessorPil

from runtime import data
from runtime.data.options import Stated
from runtime.data.tokens import Tokenizer
from tests.data.tokenizer import WORDS, library


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("most", [9, 10])
@pytest.mark.parametrize("as_roberta", [False, True])
def test_texts_and_pairs_are_cut_alike(side, most, as_roberta):
    tokenizer = library()
    if as_roberta:
        tokenizer.post_processor = processors.RobertaProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.enable_truncation(512, direction=side)
    tokenizer.enable_padding(length=20)
    ours = Tokenizer(tokenizer.to_str().encode())
    theirs = PreTrainedTokenizerFast(tokenizer_object=tokenizer, truncation_side=side)
    texts = [" ".join(WORDS[:count]) for count in range(13)]
    for given in (texts, list(product(texts, repeat=2))):
        found = ours.encode(given, most, with_types=True)
        wanted = theirs(given, truncation=True, max_length=most, return_token_type_ids=True)
        assert found.lengths.tolist() == list(map(len, wanted["input_ids"]))
        np.testing.assert_array_equal(found.ids, np.concatenate(wanted["input_ids"]))
        np.testing.assert_array_equal(found.types, np.concatenate(wanted["token_type_ids"]))
        assert found.cut == sum(len(ids) > most for ids in theirs(given)["input_ids"])


@pytest.mark.parametrize(
    ("processor", "stated"),
    [
        (
            ViTImageProcessorPil(size={"height": 24, "width": 24}),
            Stated(resize=[24, 24], resample="bilinear"),
        ),
        (
            ConvNextImageProcessorPil(size={"shortest_edge": 24}, crop_pct=0.875, resample=3),
            Stated(resize=27, resample="bicubic"),
        ),
    ],
)
def test_images_are_resized_and_cropped_alike(tmp_path, signature, whole, processor, stated):
    random = np.random.default_rng(0)
    kinds = [
        ("RGB", "jpg"),
        ("L", "jpg"),
        ("L", "png"),
        ("RGBA", "png"),
        ("LA", "png"),
        ("P", "gif"),
    ]
    sizes = [(301, 200), (37, 58), (10, 11)]
    for index, ((mode, suffix), size) in enumerate(product(kinds, sizes)):
        noise = Image.fromarray(random.integers(256, size=(*size, 4), dtype=np.uint8))
        noise.convert(mode).save(tmp_path / f"{index:02}.{suffix}")
    model = replace(signature([3, 24, 24]), data=stated)
    found = whole(data.open_prediction(tmp_path, model, data.Reading(), data.Options())).x
    for pixels, file in zip(found, sorted(tmp_path.iterdir()), strict=True):
        with Image.open(file) as image:
            wanted = processor(image.convert("RGB"), do_rescale=False, do_normalize=False)
        np.testing.assert_array_equal(pixels, wanted["pixel_values"][0], file.name)
