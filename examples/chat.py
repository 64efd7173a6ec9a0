"""Chats with an exported language model, and without PyTorch. It needs only anyshape and its `text` extra.

anyshape export HuggingFaceTB/SmolLM2-135M-Instruct -o smol.anyshape
python examples/chat.py smol.anyshape
"""

import argparse
import sys

import anyshape


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--max-new-tokens", type=int, default=200)
    options = parser.parse_args()
    model, messages = anyshape.load(options.file), []
    print("Type a message on each line. Ctrl-D ends the chat.", file=sys.stderr)
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.rstrip("\n")})
        answer = ""
        for piece in model.stream(messages, max_new_tokens=options.max_new_tokens):
            print(piece, end="", flush=True)
            answer += piece
        print()
        messages.append({"role": "assistant", "content": answer})


if __name__ == "__main__":
    main()
