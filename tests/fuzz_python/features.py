"""What a program does. `$` stands for the feature's number, which keeps its names apart from the others'."""

import re
from typing import NamedTuple

from fuzz_python.places import draw_place
from fuzz_python.programs import Feature

_NUMBERS = ("0", "1", "2", "3")
_SETTINGS = ("0", "1", "1.0", "True", "0.0", "-0.0", "None", "'a'", "(1, 2)", "int('300')", "float('nan')", "[1]")
_TENSORS = ("torch.ones(4)", "torch.zeros(4)", "torch.arange(4.0)")
_FUNCTIONS = ("(lambda n: n + 1)", "(lambda n: 2)", "abs", "math.isqrt", "functools.partial(max, 1)")
_LISTS = ("[]", "[1, 2, 3]", "[3, 1]")


class Use(NamedTuple):
    """What is done with a place. IT stands for its value, and a line `SET value` replaces that."""

    body: str
    values: tuple = _NUMBERS
    changes: tuple = ()
    forces_python: bool = False
    commutes: bool = True
    adds_operators: bool = False


def _effect(*fields, **options):
    return Use(*fields, commutes=False, **options)


def _consumed(body, *values, changes=()):
    """A use of a C object that has state. The caller may use it in the same way."""
    return Use(f"out.append({body})", values, (f"result = {body}", *changes), forces_python=True, commutes=False)


READS = (
    Use("k += IT"),
    Use("k += IT"),
    Use("if IT > 1:\n    k += 1"),
    Use("for _ in range(IT):\n    k += 2"),
    Use("y = y + IT", adds_operators=True),
    Use("out.append(repr(IT))", _SETTINGS),
    Use("k += 1 if IT else 2", _SETTINGS),
    Use("k += isinstance(IT, int) + 2 * (IT is None)", _SETTINGS),
    Use("k += IT(k)", _FUNCTIONS),
    Use("k += sum(IT) + len(IT)", _LISTS, ("IT.append(2)", "IT.clear()")),
    Use("out.append([n for n in IT])", _LISTS, ("IT.append(2)", "IT.reverse()")),
    Use("k += 2 in IT", ("{1}", "{1, 2}", "frozenset([2])", "{2: 0}", "range(2)"), ("IT.add(2)", "IT.clear()")),
    Use("out.append(list(IT))", ("{'a': 1, 'b': 2}", "{'b': 2, 'a': 1}"), ("IT['a'] = IT.pop('a')", "IT['c'] = 0")),
    Use("k += (IT is uuid.SafeUUID.safe) + len(IT.name)", ("uuid.SafeUUID.safe", "uuid.SafeUUID.unsafe")),
    Use("y = y + IT", _TENSORS, ("IT.add_(1)", "IT[1] = 2"), adds_operators=True),
    Use("k += IT.shape[0] + (IT.dtype is torch.int64)", (*_TENSORS, "torch.ones(2)", "torch.arange(4)")),
    Use("k += getattr(IT, 'scale', 1)", _TENSORS, ("IT.scale = 2", "IT.scale = 3", "del IT.scale")),
    Use("k += IT.training", ("nn.ReLU()", "nn.ReLU().eval()"), ("IT.eval()", "IT.train()")),
    Use("y = IT(y)", ("nn.ReLU()", "nn.Identity()"), ("IT.forward = torch.neg",), adds_operators=True),
    Use("k += IT.is_set()", ("threading.Event()",), ("IT.set()", "IT.set()", "IT.clear()")),
    Use("k += IT.qsize()", ("queue.Queue()",), ("IT.put(1)",), forces_python=True),
    Use("k += int(IT.sum())", ("np.ones(2)", "np.arange(3)"), ("IT[0] += 2",), forces_python=True),
)

EFFECTS = (
    _effect("SET IT + 1"),
    _effect("SET IT + 1\nk += IT"),
    _effect("k += IT\nSET (IT + 1) % 2"),
    _effect("if not IT:\n    SET 1\n    k += 1"),
    _effect("SET x.shape[0]"),
    _effect("SET IT + len(x)"),
    _effect("before$ = IT\nSET 3\nk += IT\nSET before$"),
    _effect("SET k % 4"),
    _effect("SET x.shape", _SETTINGS),
    _effect("SET y", _TENSORS),
    _effect("SET [y, k]", _LISTS),
    _effect("SET IT + x.sum(0)", _TENSORS, adds_operators=True),
    _effect("if IT is None:\n    SET x.sum(0)\ny = y + IT", ("None",), adds_operators=True),
    _effect("IT.add_(1)", _TENSORS, ("IT.zero_()",), adds_operators=True),
    _effect("IT.copy_(x.sum(0))\ny = y + IT", _TENSORS, adds_operators=True),
    _effect("IT.append(k)", _LISTS, ("IT.clear()",)),
    _effect("IT.append(y)", _LISTS, ("IT.clear()",)),
    _effect("IT.append(len(x))\nk += len(IT)", (*_LISTS, "collections.deque(maxlen=2)"), ("IT.clear()",)),
    _effect("k += IT.pop()", ("[1, 2, 3, 1]", "collections.deque([1, 2, 3])"), ("IT.append(2)",)),
    _effect("IT.reverse()\nk += IT[0]", ("[1, 2]", "[3, 1, 0]")),
    _effect("IT.clear()\nIT.extend([y, y])", _LISTS),
    _effect("IT['y'] = y", ("{}", "{'y': None}", "collections.OrderedDict()"), ("IT.clear()",)),
    _effect("k += IT.setdefault(len(x), len(IT))", ("{}", "{2: 3}"), ("IT.clear()",)),
    _effect("k += IT.pop('a', 0)", ("{'a': 1}", "{'a': 2, 'b': 0}"), ("IT['a'] = 3",)),
    _effect("IT['calls'] += 1", ("collections.Counter()", "collections.defaultdict(int)"), ("IT.clear()",)),
    _effect("IT.update(['a', 'b'])", ("collections.Counter()", "set()"), ("IT.clear()",)),
    _effect("IT.move_to_end(next(iter(IT)))", ("collections.OrderedDict(a=1, b=2, c=3)",)),
    _effect("IT.train(not IT.training)", ("nn.ReLU()",)),
    _effect("SET int(x.sum()) % 4", forces_python=True),
    _effect("IT[0] += 1", ("np.zeros(2)", "bytearray(1)", "array.array('d', [1])"), forces_python=True),
    _effect("for n in IT:\n    k += n\n    break", ("iter([1, 2, 3])", "itertools.count()"), forces_python=True),
    _effect("print('k is', k, file=IT)", ("io.StringIO()",), forces_python=True),
    _effect("IT.put(y)", ("queue.Queue()",), forces_python=True),
    _effect("k += IT.is_set()\nIT.set()", ("threading.Event()",), ("IT.clear()",), forces_python=True),
    _consumed("next(IT)", "iter([1, 2, 3])", "iter(range(9))", "reversed((1, 2))", "iter({1: 0, 2: 0})"),
    _consumed("next(IT, None)", "itertools.count()", "itertools.cycle([1, 2, 3])", "itertools.chain([1], [2])"),
    _consumed("next(IT)", "(n * 2 for n in range(9))", "map(abs, range(9))", "enumerate('abc')"),
    _consumed("list(IT)", "iter([1, 2])", "zip('ab', 'cd')", "(n for n in range(3))"),
    _consumed("[*IT]", "iter([1, 2])", "filter(None, range(3))"),
    _consumed("2 in IT", "iter([1, 2, 3, 2])"),
    _consumed("IT.random()", "random.Random(1)", "np.random.default_rng(1)", "np.random.RandomState(1)"),
    _consumed("IT.get_nowait()", "queue.Queue()", "queue.SimpleQueue()", changes=("IT.put(1); IT.put(2)",) * 3),
    _consumed("IT.read(1)", "io.StringIO('abcdef')", "io.BytesIO(b'abc')", changes=("IT.seek(0)",)),
    # The outcome of these does not depend on the order of threads.
    Use("IT.append(1)", _LISTS),
    Use("IT.add(len(x))", ("set()", "{2}")),
    Use("IT['done'] = True", ("{}", "{'done': False}"), ("IT['done'] = False",)),
    Use("next(IT)", ("itertools.count()",), forces_python=True),
    Use("with IT[0]:\n    IT[1] += 1", ("[threading.Lock(), 0]",), forces_python=True),
)


def at_a_place(random, use, may_force_python):
    place = draw_place(random, use.values is _NUMBERS, may_force_python)
    body = re.sub(r"SET (.*)", lambda found: place.set(f"({found[1]})"), use.body).replace("IT", place.get())
    values = random.sample(use.values, min(3, len(use.values)))
    changes = place.changes(values)
    own = tuple(change.replace("IT", place.get(outside=True)) for change in use.changes)
    # Threads that fill a cache at once each get an object of their own.
    is_lazy = any("lambda: VALUE" in holder.make for holder in place.holders)
    return Feature(
        body,
        changes=changes + own * (len(changes) // max(len(own), 1)),
        forces_python=use.forces_python or any(holder.forces_python for holder in place.holders),
        commutes=use.commutes and not (is_lazy and use in EFFECTS),
        adds_operators=use.adds_operators,
        **place.start(values[0]),
    )


def _tensors(*fields, **options):
    return Feature(*fields, adds_operators=True, **options)


def _python(*fields, **options):
    return Feature(*fields, forces_python=True, commutes=False, **options)


BRANCHES = (
    _tensors("if x.sum() > 0:\n    y = -y"),
    _tensors("if x.isnan().any():\n    y = y.nan_to_num()"),
    _tensors("k += 1 if x[x > 0].numel() == 0 else 2"),
    _tensors("k += torch.equal(x, x.abs())"),
    _tensors("k += bool(x.sum() > 0) and bool(x.sum() < 20)"),
    _tensors("out.append(x.sum().item())"),
    _tensors("for n in range(3):\n    if x.sum() < 10 * n:\n        break\n    k += 1"),
    _tensors("n = x.sum()\nwhile n > 0:\n    n, k = n - 16, k + 1", forces_python=True),
    _tensors("k += (3, 1, 2)[(x > 0).sum() % 3]", forces_python=True),
    _tensors("out.append(x.tolist())", forces_python=True),
    _tensors("out.append(x.numpy().sum())", forces_python=True),
    _tensors("if len(x) > 2:\n    y = -y"),
    Feature("k += 1 if x.shape[0] % 2 else 2"),
    Feature("k += {1: 1, 2: 3}.get(len(x), 0)"),
    Feature("for _ in range(len(x)):\n    k += 1"),
    Feature("out.append(max(len(x), 3) ** 2)"),
    Feature("out.append(plan$(len(x)))", "plan$ = functools.lru_cache(lambda n: n + 1)", ("plan$.cache_clear()",)),
)

ERRORS = (
    Feature("if len(x) == 3:\n    raise ValueError('three rows')"),
    Feature("if len(x) > 3:\n    raise Stop(k)", definitions=("class Stop(Exception):\n    pass",)),
    Feature("if len(x) == 1:\n    raise Exit", definitions=("class Exit(KeyError):\n    pass",)),
    Feature("k += 6 // (len(x) - 2) > 0"),
    _tensors("assert x.sum() > -5"),
    _tensors("if x.sum() > 20:\n    raise OverflowError"),
    _tensors("y = y + x[2]"),
    _tensors("y = y + torch.ones(3, 4)"),
    _tensors("out.append(x.view(2, -1, 4).sum(0))"),
    _tensors("out.append(torch.arange(3.0)[x.long()])"),
)

QUESTIONS = (
    Feature("k += type(x) is torch.Tensor"),
    Feature("k += type(y) == torch.Tensor and y.__class__ is torch.Tensor"),
    Feature("out.append(type(y).__name__)"),
    Feature("k += {torch.Tensor: 1}.get(type(x), 2)"),
    Feature("k += isinstance(y, torch.Tensor) + 2 * isinstance(x, nn.Parameter) + torch.is_tensor(x)"),
    Feature("k += (type(x.shape[0]) is int) + isinstance(len(x), int) + 2 * (type(x.shape) is torch.Size)"),
    Feature("k += (x is y) + 2 * (x.contiguous() is x) + (x.float() is x)"),
    Feature("k += hasattr(x, 'tag') + 2 * hasattr(y, 'tag')"),
    Feature("k += getattr(x, 'tag', 0)"),
    Feature("k += x.is_contiguous()"),
    Feature("out.append(f'{x.dtype} {x.device} {x.ndim}')"),
    Feature("out.append(f'{x.shape} {len(x):03}')"),
    Feature("k += torch.is_grad_enabled()"),
    Feature("match x:\n    case torch.Tensor(ndim=2):\n        k += 1"),
    Feature("out.append(f'{x.sum()}')", forces_python=True),
    Feature("out.append(str(x))", forces_python=True),
)

_LINEAR = "nn.Linear(4, 4).requires_grad_(False)"
_WHOLE_WEIGHTS = "layer$.load_state_dict({'weight': data(4, START), 'bias': torch.ones(4)})"
_HOOKS = (
    "handles$.append(layer$.register_forward_hook(lambda module, inputs, output: -output))",
    "handles$.append(layer$.register_forward_pre_hook(lambda module, inputs: (-inputs[0],)))",
    "handles$.pop().remove()",
)
_MODES = ("layer$.eval()", "layer$.train()")
_SWITCH = "class Switch(nn.Module):\n    def forward(self, x):\n        return x if self.training else -x"

LAYERS = (
    _tensors(
        "y = self.layer$(y)",
        f"model.layer$ = layer$ = {_LINEAR}\n{_WHOLE_WEIGHTS.replace('START', '-1')}\nhandles$ = []",
        (*_HOOKS, _WHOLE_WEIGHTS.replace("START", "0"), "layer$.bias = None", "model.layer$ = nn.Identity()"),
        parameters=("self",),
    ),
    _tensors("y = layer$(y)", "layer$ = nn.Sequential(Switch())\nhandles$ = []", _HOOKS + _MODES * 2, (_SWITCH,)),
    _tensors(
        "for layer in layers$:\n    y = layer(y)",
        "layers$ = nn.ModuleList([nn.ReLU()])",
        ("layers$.append(Switch().eval())", "del layers$[0]", "layers$.train()", "layers$[0] = nn.ReLU()"),
        (_SWITCH,),
    ),
    _tensors(
        "out.append(layer$(x))",
        "layer$ = nn.BatchNorm1d(4, eps=1, affine=False)",
        (*_MODES, "layer$.momentum = None", "layer$.reset_running_stats()"),
        commutes=False,
    ),
    _tensors(
        "y = layer$(y)",
        "layer$, relu$, forward$ = nn.ReLU(), F.relu, nn.ReLU.forward",
        (
            "F.relu = lambda x, inplace=False: -x",
            "F.relu = relu$",
            "nn.ReLU.forward = lambda self, x: -x",
            "nn.ReLU.forward = forward$",
        ),
    ),
    _tensors(
        "self.total$ += 1",
        "model.total$ = torch.zeros(4)",
        ("model.total$.zero_()", "model.total$ = torch.ones(4)"),
        parameters=("self",),
        commutes=False,
    ),
    _tensors("x.add_(1)", commutes=False),
)

OTHERS = (
    Feature("k += round(1.5)", changes=("round = lambda n: 1", "round = lambda n: 1", "del round")),
    Feature("k += int(os.getenv('FUZZ_$', '0'))", changes=("os.environ['FUZZ_$'] = '1'", "os.environ.pop('FUZZ_$')")),
    Feature("k += 'late$' in globals()", changes=("late$ = 0", "late$ = 0", "del late$")),
    Feature("k += hasattr(self, 'late$')", "", ("model.late$ = 0", "Model.late$ = 0"), parameters=("self",)),
    Feature("k += one$()", "def one$():\n    return 1", ("one$.__code__ = (lambda: 2).__code__", "one$ = lambda: 1")),
    Feature("k += count$()", "def count$(seen=[]):\n    seen.append(0)\n    return len(seen) % 3", commutes=False),
    _python("print('k is', k)"),
    _python("print(x.shape, x.sum())"),
    _python("k += random.randrange(3)", changes=("random.seed(1)",)),
    _python("if random.random() < 0.5:\n    k += 1"),
    _python("out.append(np.random.rand())", changes=("np.random.seed(1)",)),
    _python("torch.set_grad_enabled(False)"),
)
