"""Data sets of every kind, made without a random generator so that their bytes never change."""

import struct

import numpy as np
from PIL import Image


def table(folder):
    rows = (
        f"{1000 + row % 45 * 7.31:.2f},{row % 9},{'yes' if row % 45 % 7 else 'no'}"
        for row in range(60)
    )
    (folder / "t.csv").write_text("\n".join(["a,b,answer", *rows]))
    return folder / "t.csv"


def arrays(folder):
    np.savez(folder / "d.npz", x=np.arange(120.0).reshape(60, 2), y=np.arange(60) % 7 % 3)
    return folder / "d.npz"


def images(folder):
    for index in range(24):
        kinds = [("L", index), ("I;16", 999 * index), ("RGBA", (255, 250, 255, 10 * index))]
        mode, colour = kinds[index % 3]
        place = folder / ("train" if index < 20 else "test") / "ab"[index % 5 > 0]
        place.mkdir(parents=True, exist_ok=True)
        Image.new(mode, (5, 3), colour).save(place / f"{index}.png")
    return folder


def idx(folder):
    for pair, count in {"train": 20, "t10k": 4}.items():
        pixels = struct.pack(">HBB3I", 0, 8, 3, count, 2, 2) + bytes(range(4 * count))
        labels = struct.pack(">HBBI", 0, 8, 1, count) + bytes(one % 3 for one in range(count))
        (folder / f"{pair}-images-idx3-ubyte").write_bytes(pixels)
        (folder / f"{pair}-labels-idx1-ubyte").write_bytes(labels)
    return folder


def text(folder):
    (folder / "t.txt").write_text("".join("abcdefg"[index * index % 7] for index in range(400)))
    (folder / "valid.txt").write_text("abce" * 9)
    return folder / "t.txt"


BCE = {"target": [1], "loss": "bce"}
# The data, the model's shape and settings, and the command's options.
CASES = {
    "table": (table, [2], {}, {"valid_fraction": 0.2}),
    "table for bce": (table, [2], BCE, {"valid_fraction": 0.2}),
    "arrays": (arrays, [2], {}, {"valid_fraction": 0.3}),
    "images": (images, [3, 4, 4], {}, {"patience": 2, "flip": True, "crop": 1}),
    "images for bce": (images, [3, 4, 4], BCE, {"valid_fraction": 0.25}),
    "idx": (idx, [1, 2, 2], {}, {"patience": 2}),
    "autoencoder": (idx, [1, 2, 2], {"target": [4], "loss": "mse"}, {}),
    "text": (text, [8], {"classes": 7, "tokens": 7, "target": [8]}, {"valid": "valid.txt"}),
    "text with one target": (text, [8], {"classes": 7, "tokens": 7}, {}),
}
