"""Real text and photographs, since the error of integer arithmetic depends on the data."""

from __future__ import annotations

import random
import re
from functools import cache
from pydoc_data.topics import topics

import numpy as np

_MEAN, _DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])  # ImageNet's.


@cache
def paragraphs() -> list[str]:
    """Returns the long paragraphs of Python's language reference, which comes with the interpreter."""
    found = (" ".join(text.split()) for name in sorted(topics) for text in topics[name].split("\n\n"))
    return list(dict.fromkeys(text for text in found if len(text) > 300 and re.match(r"[A-Z][a-z]* [a-z]", text)))


def token_ids(tokenizer: object, length: int, choose: random.Random) -> list[int]:
    """Returns that many tokens from the start of a paragraph on, with the tokenizer's own special ones."""
    start = choose.randrange(len(paragraphs()) - 60)
    return tokenizer(" ".join(paragraphs()[start : start + 60]), truncation=True, max_length=length)["input_ids"]


def photographs(count: int, height: int, width: int, choose: random.Random) -> np.ndarray:
    """Returns normalised crops of the two photographs that come with scikit-learn."""
    from sklearn.datasets import load_sample_images

    crops = []
    for image in choose.choices(load_sample_images().images, k=count):
        top, left = choose.randrange(len(image) - height), choose.randrange(image.shape[1] - width)
        crops.append((image[top : top + height, left : left + width] / np.float32(255) - _MEAN) / _DEVIATION)
    return np.stack(crops).transpose(0, 3, 1, 2).copy()
