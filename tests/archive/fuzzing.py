"""`python fuzzing.py FIRST_SEED COUNT FOLDER`: changes frozen files at random, under valid checksums, and runs them.

Each must raise one of our errors, or give what the NumPy kernels give for its graph. A crash ends this process, which
is why it is not the tests' own.
"""

import copy
import faulthandler
import random
import sys
import warnings
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # The helpers that all tests share.

import numpy as np
import safetensors.numpy
from documents import join, split
from interpreting import interpret

import anyshape
from anyshape.archive import ContainerFile, read_document
from anyshape.shapes.floats import bits_of

FILES = sorted(Path(__file__).with_name("frozen").glob("*.anyshape"))
# No size between these: a program may take as long as its sizes say.
NUMBERS = [-1, -2, 0, 1, 2, 3, 7, 64, 2**62, 2**63 - 1, -(2**63), 2**64]
ODDITIES = [None, True, "", "add", "{0}", 0.5, [], {}, [[]], {"float": "nan"}, {"dtype": "bool"}, {"real": 1}]


def places_in(owner):
    for key in owner if isinstance(owner, dict) else range(len(owner)):
        if key not in ("at", "message", "notes"):
            yield owner, key
            if isinstance(owner[key], dict | list):
                yield from places_in(owner[key])


def mutate(document, choose):
    places = list(places_in(document))
    numbers = [(owner, key) for owner, key in places if type(owner[key]) is int]
    way = choose.randrange(8)
    owner, key = choose.choice(numbers if way < 3 else places)
    if way < 3:
        owner[key] = owner[key] + choose.choice([-1, 1]) if way else choose.choice(NUMBERS)
    elif way < 6:  # What another field of this name holds, which is likely to pass for right.
        owner[key] = copy.deepcopy(choose.choice([other[name] for other, name in places if name == key]))
    elif way == 6:
        owner[key] = copy.deepcopy(choose.choice(ODDITIES))
    else:
        del owner[key]


def narrowed(document, choose):
    """With one output, so that it compiles quickly."""
    (program,) = document["programs"]
    program["outputs"] = [choose.choice(program["outputs"])]
    program["traces"] = [{**program["traces"][0], "result": {"output": 0}}]


def by_the_numpy_kernels(path, arguments):
    container = ContainerFile(path).read()
    (program,) = read_document(container.document, container.types).programs
    trace = program.traces[0]
    named = trace.signature.arguments[1]
    leaves = sorted(zip(named.children, named.keys, strict=True))
    inputs = [arguments[name] for leaf, name in leaves if leaf.kind == "input"]
    inputs = [anyshape.tensor(x).to(value.dtype) for x, value in zip(inputs, program.graph.inputs, strict=True)]
    numbers = [arguments[name].item() for leaf, name in leaves if leaf.kind == "number"]
    numbers = [bits_of(number) if type(number) is float else number for number in numbers]
    weights = [anyshape.tensor(weight.read(container.tensors)) for weight in trace.weights]
    return interpret(program.graph, inputs, weights, numbers)[0].numpy()


def attempt(seed, path):
    choose = random.Random(seed)
    header, document, data = split(source := choose.choice(FILES))
    if has_calls := source.with_suffix(".calls").exists():
        narrowed(document, choose)
    for _ in range(choose.choice([1, 1, 2, 4])):
        mutate(document, choose)
    try:
        loaded = anyshape.load(join(path, header, document, data))
    except anyshape.ArchiveError:
        return "refused"
    try:
        str(loaded)
        if not has_calls:
            loaded({"x": np.ones((4, 2), np.float32)}, np.zeros((2, 2), np.float32), step=3)
            return "ran"
        tensors = safetensors.numpy.load_file(source.with_suffix(".calls"))
        arguments = {key[2:]: x for key, x in tensors.items() if key[0] == "1" and not key[2:].isdigit()}
        result = loaded(**arguments)
    except anyshape.Error as error:
        str(error)
        return "raised"
    if document["programs"][0]["traces"][0]["result"] != {"output": 0}:
        return "ran"
    try:
        expected = by_the_numpy_kernels(path, arguments)
    except IndexError:  # The check of some indices is gone. Generated code clamps them, and NumPy does not.
        return "ran"
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(result.astype(float), expected.astype(float), rtol=2e-5, atol=2e-5)
    return "compared"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    faulthandler.enable()
    first, count, outcomes = int(sys.argv[1]), int(sys.argv[2]), Counter()
    for seed in range(first, first + count):
        print("seed", seed, flush=True)
        faulthandler.dump_traceback_later(60, exit=True)
        outcomes[attempt(seed, Path(sys.argv[3]) / "fuzzed")] += 1
    print(dict(outcomes))
