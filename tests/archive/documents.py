"""Reads and writes files by docs/format.md alone, so that tests can make ones that anyshape never would."""

import json

import xxhash


def split(path):
    """The header, the document and the tensors' bytes."""
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    return header, json.loads(header["__metadata__"]["anyshape.document"]), data[end:]


def join(path, header, document, data):
    text = document if isinstance(document, str) else json.dumps(document)
    metadata = {"anyshape.checksum": "0" * 32, "anyshape.document": text}
    encoded = json.dumps({**header, "__metadata__": metadata}, separators=(",", ":")).encode()
    whole = len(encoded).to_bytes(8, "little") + encoded + data
    path.write_bytes(whole.replace(b"0" * 32, xxhash.xxh3_128_hexdigest(whole).encode(), 1))
    return path


def edited(path, edit):
    """A copy with a valid checksum. `edit(document, its first program)` changes the document in place."""
    header, document, data = split(path)
    edit(document, document["programs"][0])
    return join(path.with_suffix(".edited"), header, document, data)


def node(program, operator):
    return next(node for node in program["nodes"] if node["op"] == operator)
