"""The commonest mistakes: the whole text of each error, and that the fix which it suggests works."""

import re
import runpy
import traceback
from typing import NamedTuple

import pytest
import torch
from support import assert_close, assert_gives_eagers_result
from torch import nn

import anyshape

pytestmark = pytest.mark.usefixtures("no_grad")

PRELUDE = "import anyshape, torch; from torch import nn, ones, randn; torch.manual_seed(0)\n"


class Mistake(NamedTuple):
    code: str  # Defines `f`, and then `args`, which it may first call `f` with.
    error: str
    # Where the fix goes: the first is replaced by the second, in which `{}` is the code that the message quotes.
    edit: tuple[str, str]


MISTAKES = {
    "sizes that disagree": Mistake(
        """def f(hidden, positions):
    return hidden + positions
args = randn(2, 5), randn(2, 7)""",
        """ShapeError: model.py:3: cannot broadcast shapes [2, 5] and [2, 7]: the sizes 5 and 7 differ, and neither is 1
    return hidden + positions
  hidden.shape[0] is 2, hidden.shape[1] is 5, positions.shape[0] is 2, positions.shape[1] is 7
  fix: make sure that hidden.shape[1] == positions.shape[1]""",
        ("randn(2, 7)", "randn(2, 5)\nhidden, positions = args\nassert {}"),
    ),
    "the wrong number of features": Mistake(
        """layer = nn.Linear(8, 4)
def f(x):
    return layer(x)
args = randn(2, 9),""",
        """ShapeError: model.py:4: a linear layer with a weight of shape [4, 8] cannot take a tensor of shape [2, 9]
    return layer(x)
  x.shape[0] is 2, x.shape[1] is 9
  fix: make sure that x.shape[1] == 8""",
        ("randn(2, 9),", "(x := randn(2, 8)),\nassert {}"),
    ),
    "too many tokens": Mistake(
        """positions = randn(1, 512)
def f(tokens):
    return tokens + positions[:, : tokens.shape[1]]
tokens = randn(2, 513)
args = tokens,""",
        """ShapeError: model.py:4: cannot broadcast shapes [2, 513] and [1, 512]: the sizes 513 and 512 differ, and \
neither is 1
    return tokens + positions[:, : tokens.shape[1]]
  tokens.shape[0] is 2, tokens.shape[1] is 513
  fix: make sure that tokens.shape[1] <= 512, as in `tokens[:, :512]`""",
        ("args = tokens", "args = {}"),
    ),
    "a token id out of range": Mistake(
        """table = nn.Embedding(100, 4)
def f(ids):
    return table(ids)
ids = torch.tensor([[3, 100]])
args = ids,""",
        """OutOfRangeError: model.py:4: index 100 is out of range for an embedding table of size 100
    return table(ids)
  fix: correct the indices, or limit them as in `ids.clamp(0, 99)`""",
        ("args = ids", "args = {}"),
    ),
    "float64 from NumPy": Mistake(
        """layer = nn.Linear(8, 4)
def f(x):
    return layer(x)
args = randn(2, 8).double(),""",
        """DTypeError: model.py:4: a linear layer needs tensors of one dtype, but got float64 and float32
    return layer(x)
  fix: convert the first with `.float()`""",
        (".double()", ".double(){}"),
    ),
    "indices that are floats": Mistake(
        """table = nn.Embedding(100, 4)
def f(ids):
    return table(ids)
args = ones(2, 3),""",
        """DTypeError: model.py:4: the indices of an embedding must be int64 or int32, not float32
    return table(ids)
  fix: convert them with `.long()`""",
        ("ones(2, 3)", "ones(2, 3){}"),
    ),
    "no batch axis": Mistake(
        """def f(x):
    return x.mean(2)
args = randn(2, 3),""",
        """OutOfRangeError: model.py:3: dimension 2 is out of range: expected one from -2 to 1
    return x.mean(2)
  fix: if the tensor lacks its batch axis, add one with `.unsqueeze(0)`""",
        ("randn(2, 3)", "randn(2, 3){}"),
    ),
    "a reshape that does not divide": Mistake(
        """def f(x):
    return x.view(len(x), 4, -1)
args = randn(2, 9),""",
        """ShapeError: model.py:3: cannot reshape [2, 9] to [2, 4, -1]
    return x.view(len(x), 4, -1)
  x.shape[0] is 2, x.shape[1] is 9
  fix: make sure that x.shape[1] % 4 == 0""",
        ("randn(2, 9),", "(x := randn(2, 12)),\nassert {}"),
    ),
    "a branch on values": Mistake(
        """def f(x):
    if x.sum() > 0:
        return x * 2
args = ones(3),""",
        """DataDependentError: model.py:3: cannot decide whether `x.sum() > 0`, which is not known until the program \
runs
    if x.sum() > 0:
  x.sum() > 0 is read from a tensor at model.py:3
  fix: if it always holds, put `anyshape.check(x.sum() > 0)` before this line; if not, choose with where() or \
torch.cond, or use torch.compile(model, backend="anyshape")""",
        ("    if ", "    {}\n    if "),
    ),
    "a branch on what a mask kept": Mistake(
        """def f(x):
    kept = x[x > 0]
    if len(kept) > 0:
        return kept.max()
args = ones(3),""",
        """DataDependentError: model.py:4: cannot decide whether `len(kept) > 0`, which is not known until the program \
runs
    if len(kept) > 0:
  count(kept) is a size that depends on the data at model.py:3
  fix: if it always holds, put `anyshape.check(len(kept) > 0)` before this line; if not, choose with where() or \
torch.cond, or use torch.compile(model, backend="anyshape")""",
        ("    if ", "    {}\n    if "),
    ),
    "a Python loop over a value": Mistake(
        """def f(n):
    count = n.item()
    return torch.tensor(list(range(count)))
args = torch.tensor(3),""",
        """DataDependentError: model.py:4: Python needs the value of `count`, which is not known until the program runs
    return torch.tensor(list(range(count)))
  count is read from a tensor at model.py:3
  fix: work on whole tensors, such as `torch.arange(count)`, move this step out of the compiled code, or use \
torch.compile(model, backend="anyshape")""",
        ("torch.tensor(list(range(count)))", "{}"),
    ),
    "a failed check": Mistake(
        """def f(x):
    anyshape.check(len(x) % 2 == 0, "they come in pairs")
    return x * 2
args = ones(3),""",
        """CheckError: model.py:3: the check `x.shape[0] % 2 == 0` failed: they come in pairs
    anyshape.check(len(x) % 2 == 0, "they come in pairs")
  x.shape[0] is 3
  fix: make sure that x.shape[0] % 2 == 0""",
        ("ones(3),", "(x := ones(4)),\nassert {}"),
    ),
    "a mark that the code breaks": Mistake(
        """def f(x):
    return x + 1 if len(x) == 6 else x
x = ones(6)
anyshape.mark_dynamic(x, 0)
args = x,""",
        """ConstraintViolationError: model.py:3: the code breaks 1 mark
    return x + 1 if len(x) == 6 else x
  x.shape[0] is marked dynamic, but is fixed by `x.shape[0] == 6` at model.py:3
  fix: change the code, or mark instead with `anyshape.mark_static(x, 0)`""",
        ("anyshape.mark_dynamic(x, 0)", "{}"),
    ),
    "a division by zero": Mistake(
        """def f(a, b):
    return a // b
b = torch.tensor([2, 0])
args = torch.tensor([4, 5]), b""",
        """DivisionByZeroError: model.py:3: integer division by zero
    return a // b
  fix: keep zeros out of the divisor, as in `b + (b == 0)`""",
        ("]), b", "]), {}"),
    ),
}


def load(folder, code):
    folder.mkdir()
    (folder / "model.py").write_text(PRELUDE + code)
    found = runpy.run_path(str(folder / "model.py"))
    return found["f"], found["args"]


SPECULATED = [name for name, mistake in MISTAKES.items() if mistake.error.startswith("DataDependentError")]


def error_of(mistake, folder):
    function, args = load(folder, mistake.code)
    with pytest.raises(anyshape.Error) as caught:
        anyshape.compile(function, strict=mistake.error.startswith("DataDependentError"))(*args)
    return caught.value


@pytest.mark.parametrize("name", SPECULATED)
def test_a_question_about_data_is_a_mistake_only_if_strict(name, tmp_path):
    function, args = load(tmp_path / "speculated", MISTAKES[name].code)
    assert_gives_eagers_result(function, *args, eager_calls=0)


@pytest.mark.parametrize("name", MISTAKES)
def test_the_whole_text_of_an_error(name, tmp_path):
    error = error_of(MISTAKES[name], tmp_path / "wrong")
    assert f"{type(error).__name__}: {error}".replace(f"{tmp_path}/wrong/", "") == MISTAKES[name].error
    frames = traceback.extract_tb(error.__traceback__)
    assert {frame.filename for frame in frames} <= {__file__, str(tmp_path / "wrong" / "model.py")}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_suggested_fix_works(name, tmp_path):
    mistake = MISTAKES[name]
    fix = error_of(mistake, tmp_path / "wrong").fix
    quoted = re.search("`(.*)`", fix) or re.search("make sure that (.*)", fix)
    old, new = mistake.edit
    function, args = load(tmp_path / "fixed", mistake.code.replace(old, new.format(quoted[1])))
    fast = anyshape.compile(function, strict=name in SPECULATED)
    assert_close(fast(*args), function(*args))
    assert (len(fast.programs), fast.eager_calls) == (1, 0)


def test_a_warm_call_raises_the_same_text_as_a_first_call(tmp_path):
    mistake = MISTAKES["too many tokens"]
    function, args = load(tmp_path / "warm", mistake.code)
    fast = anyshape.compile(function)
    fast(torch.ones(1, 3))
    with pytest.raises(anyshape.ShapeError) as caught:
        fast(*args)
    assert f"ShapeError: {caught.value}".replace(f"{tmp_path}/warm/", "") == mistake.error


def test_a_model_of_library_layers_names_the_call_that_failed():
    fast = anyshape.compile(nn.Sequential(nn.Linear(8, 4)))
    fast(torch.ones(2, 8))
    with pytest.raises(anyshape.ShapeError) as caught:
        fast(torch.ones(2, 9))
    assert (caught.value.at.file, caught.value.at.text) == (__file__, "fast(torch.ones(2, 9))")


@pytest.mark.parametrize("strict", [False, True])
def test_the_users_own_error_keeps_only_their_frames_until_tracebacks_are_logged(strict):
    def unpack(x):
        batch, length = x.shape
        return batch * length

    def files():
        with pytest.raises(ValueError, match="not enough values") as caught:
            anyshape.compile(unpack, strict=strict)(torch.ones(3))
        assert getattr(caught.value, "__notes__", []) == ["anyshape was tracing a call with x of shape [3]"]
        return {frame.filename for frame in traceback.extract_tb(caught.value.__traceback__)}

    assert files() == {__file__}
    anyshape.set_logs("tracebacks")
    assert any("anyshape" in file for file in files() - {__file__})
