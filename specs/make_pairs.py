"""Writes pairs of images for siamese.tvmnet, from a folder of MNIST's four files.

python specs/make_pairs.py /usr/share/datasets/fashion-mnist
"""

import gzip
import sys
from pathlib import Path

import numpy as np


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


for part in ("train", "t10k"):
    images = read_idx(Path(sys.argv[1], f"{part}-images-idx3-ubyte.gz"), 16).reshape(-1, 1, 28, 28)
    labels = read_idx(Path(sys.argv[1], f"{part}-labels-idx1-ubyte.gz"), 8)
    # Half of the images get their neighbour in the order of classes, and the rest any image.
    left = labels.argsort(kind="stable")
    right = np.where(left % 2, np.roll(left, 1), np.random.default_rng(0).permutation(left))
    same = labels[left] == labels[right]
    np.savez(f"pairs_{part}.npz", left=images[left], right=images[right], same=same)
