"""Embeds sentences with an exported encoder, and without PyTorch. It needs only anyshape and tokenizers.

anyshape export sentence-transformers/all-MiniLM-L6-v2 -o minilm.anyshape
python examples/embed.py minilm.anyshape "How do I reset my password?" "I cannot log in." "Rain is likely."
"""

import argparse
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import anyshape


def load_tokenizer(name):
    tokenizer = Tokenizer.from_file(name) if Path(name).is_file() else Tokenizer.from_pretrained(name)
    tokenizer.enable_padding()  # To the longest of each batch: the program takes any length.
    tokenizer.enable_truncation(512)
    return tokenizer


def embed(encoder, tokenizer, sentences):
    """The mean of each sentence's tokens, scaled to length one."""
    encodings = tokenizer.encode_batch(sentences)
    mask = np.array([one.attention_mask for one in encodings])
    hidden = encoder(
        input_ids=[one.ids for one in encodings],
        attention_mask=mask,
        token_type_ids=[one.type_ids for one in encodings],
    ).last_hidden_state
    sums = (hidden * mask[..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("sentences", nargs="+")
    parser.add_argument(
        "--tokenizer", default="sentence-transformers/all-MiniLM-L6-v2", help="a Hugging Face id, or a tokenizer.json"
    )
    options = parser.parse_args()
    embeddings = embed(anyshape.load(options.file), load_tokenizer(options.tokenizer), options.sentences)
    print("Similarity to the first:")
    for sentence, similarity in zip(options.sentences, embeddings @ embeddings[0], strict=True):
        print(f"{similarity:7.4f}  {sentence}")


if __name__ == "__main__":
    main()
