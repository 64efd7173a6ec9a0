"""What release 0.1.0 pickled still opens. The files were written by that release, and are never made again."""

import pickle
from pathlib import Path

import numpy as np
import torch

import anyshape

FOLDER = Path(__file__).with_name("pickles")


def opened(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def test_a_compiled_module_and_function_compile_again():
    module, function = opened("module"), opened("function")
    assert module(torch.tensor([[1.0, 10.0]])).tolist() == [[33]] and len(module.programs) == 1
    assert function(torch.tensor([-1.0, 2.0])).tolist() == [0, 2] and len(function.programs) == 1


def test_a_result_a_tensor_and_an_error_keep_their_contents():
    pair, error = opened("result").pair, opened("error")
    assert (pair.low.tolist(), pair.high.tolist(), opened("tensor").tolist()) == ([0], [2], [1])
    assert isinstance(error, anyshape.ShapeError) and str(error).startswith("model.py:1: x must have 1 axes")


def test_a_loaded_function_opens_in_a_process_that_has_not_imported_anyshape(run_python):
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))([5.0]).pair.high)"
    assert run_python(script, FOLDER / "loaded.pickle") == str(np.array([6], np.float32))
