"""Embeds sentences with an exported encoder, and without PyTorch. It needs only anyshape and its `text` extra.

anyshape export sentence-transformers/all-MiniLM-L6-v2 -o minilm.anyshape
python examples/embed.py minilm.anyshape "How do I reset my password?" "I cannot log in." "Rain is likely."
"""

import argparse

import anyshape


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("sentences", nargs="+")
    options = parser.parse_args()
    embeddings = anyshape.load(options.file).encode(options.sentences, normalize_embeddings=True)
    print("Similarity to the first:")
    for sentence, similarity in zip(options.sentences, embeddings @ embeddings[0], strict=True):
        print(f"{similarity:7.4f}  {sentence}")


if __name__ == "__main__":
    main()
