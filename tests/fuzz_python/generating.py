"""Draws a seed's program: its features, what surrounds each, where each is written, and the steps."""

from random import Random

from fuzz_python import features, tensors
from fuzz_python.programs import Program, Step, indented, joined

_SHARE_THAT_MAY_FORCE_PYTHON = 0.45
_SHARE_WITH_RACING_THREADS = 0.15
_MOST_THAT_ADD_OPERATORS = 2

_FIRSTS = ("y = x * 2", "y = x + 1")
_LASTS = ("return y, k, out", "return y, k, out", "return {'y': y, 'k': k, 'out': out}", "return y * (k % 3), k, out")
_FUNCTION = "def run(PARAMETERS):\n    BODY\n"
_METHOD = "def run(self, PARAMETERS):\n    BODY\n"
_ENTRIES = (
    ("object", "self = model\n" + _FUNCTION + "return compile(run)"),
    ("nn.Module", "self = model\n" + _FUNCTION + "return compile(run)"),
    ("nn.Module", _METHOD + "Model.forward = run\nreturn compile(model)"),
    ("nn.Module", _METHOD + "Model.forward = run\nreturn compile(model)"),
    ("object", _METHOD + "Model.__call__ = run\nreturn compile(model)"),
    ("object", _METHOD + "Model.run = run\nreturn compile(model.run)"),
    ("object", _METHOD + "Model.fast = compile(run)\nreturn model.fast"),
    ("object", _METHOD + "return compile(functools.partial(run, model))"),
)

_HANDLERS = (
    "try:\n    BODY\nexcept Exception:\n    k += 1",
    "try:\n    BODY\nexcept BaseException as error:\n    out.append(type(error).__name__)",
    "try:\n    BODY\nexcept (RuntimeError, LookupError):\n    k += 2\nelse:\n    k += 1",
    "try:\n    BODY\nexcept Exception as error:\n    raise TypeError from error",
    "with contextlib.suppress(Exception):\n    BODY",
)
_BLOCKS = (
    "if len(x) > 2:\n    BODY",
    "if x.shape[0] != 2:\n    BODY",
    "for _ in range(2):\n    BODY",
    "for _ in range(len(x) % 3):\n    BODY",
    "with torch.no_grad():\n    BODY",
)
_ON_DATA = "if x.sum() > 0:\n    BODY"

# Each is a definition, the expression that calls it, and the changes that it allows.
_HELPER = "def helper$(LOCALS):\n    BODY\n"
_REPLACEMENT = "lambda LOCALS: (y, k + 1)"
_HELPERS = (
    (_HELPER, "helper$(LOCALS)", ()),
    ("global helper$\n" + _HELPER, "helper$(LOCALS)", (f"helper$ = {_REPLACEMENT}",)),
    ("global helper$\n@functools.singledispatch\n" + _HELPER, "helper$(LOCALS)", ()),
    (_HELPER + "partial$ = functools.partial(helper$)", "partial$(LOCALS)", ()),
    (_HELPER + "def steps$(*values):\n    yield helper$(*values)", "next(steps$(LOCALS))", ()),
    (
        "global part$\nclass Part$:\n    def apply(part, LOCALS):\n        BODY\npart$ = Part$()",
        "part$.apply(LOCALS)",
        (f"part$.apply = {_REPLACEMENT}", "del part$.apply", f"type(part$).apply = staticmethod({_REPLACEMENT})"),
    ),
    (
        "global part$\nclass Part$(nn.Module):\n    def forward(part, LOCALS):\n        BODY\npart$ = Part$()",
        "part$(LOCALS)",
        ("handle$ = part$.register_forward_hook(lambda module, inputs, output: (output[0], 1))", "handle$.remove()"),
    ),
    (
        "global part$, hook$, hooked$\n" + _HELPER + "class Part$(nn.Module):\n"
        "    def forward(part, LOCALS):\n        return y, k\n"
        "part$, hook$ = Part$(), lambda module, inputs, output: helper$(*inputs)\n"
        "hooked$ = part$.register_forward_hook(hook$)",
        "part$(LOCALS)",
        ("hooked$.remove()", "hooked$ = part$.register_forward_hook(hook$)"),
    ),
)

_GRAD_MODES = ("torch.set_grad_enabled(False)", "torch.set_grad_enabled(True)")
_MODULE_CHANGES = ("model.eval()", "model.train()")
_TOP_HOOKS = ("top = model.register_forward_pre_hook(lambda module, inputs: (-inputs[0], *inputs[1:]))", "top.remove()")
_ODD_ARGUMENTS = ("x.tag = 2", "x = x.T.contiguous().T", "x[:1] = torch.nan", "x = x.double()")


def _around(template, body):
    before, after = template.split("BODY")
    start = before.rstrip(" ")
    for _ in range((len(before) - len(start)) // 4):
        body = indented(body)
    return start + body + after


def _numbered(feature, number):
    def numbered(field):
        if isinstance(field, tuple):
            return tuple(map(numbered, field))
        return field.replace("$", str(number)) if isinstance(field, str) else field

    return feature._make(map(numbered, feature))


def _in_a_helper(random, feature):
    definition, call, changes = random.choice(_HELPERS)
    names = ", ".join(("x, y, k, out", *feature.parameters))
    body = joined(feature.declaration, feature.body, "return y, k")
    return feature._replace(
        body=f"y, k = {call.replace('LOCALS', names)}",
        declaration="",
        enclosed=joined(feature.enclosed, _around(definition.replace("LOCALS", names), body).rstrip()),
        changes=feature.changes + tuple(change.replace("LOCALS", names) for change in changes),
    )


def _draw_feature(random, may_force_python):
    pools = features.READS, features.EFFECTS, features.BRANCHES, features.ERRORS, features.QUESTIONS, features.LAYERS
    (pool,) = random.choices((*pools, features.OTHERS), (8, 7, 2, 1.5, 2, 2, 1.5))
    feature = random.choice(pool)
    if isinstance(feature, features.Use):
        feature = features.at_a_place(random, feature, may_force_python)
    if random.random() < 0.15:
        feature = feature._replace(body=_around(random.choice(_BLOCKS), feature.body))
    elif random.random() < 0.06:
        feature = feature._replace(body=_around(_ON_DATA, feature.body), adds_operators=True)
    if random.random() < (0.5 if pool is features.ERRORS else 0.15):
        feature = feature._replace(body=_around(random.choice(_HANDLERS), feature.body))
    return _in_a_helper(random, feature) if random.random() < 0.35 else feature


def _nested(random, first, second):
    """Returns one feature in which the second runs if, or although, the first fails."""
    clause = random.choice(("finally", "finally", "except Exception"))
    return first._replace(
        body=f"try:\n{indented(first.body)}\n{clause}:\n{indented(second.body)}",
        forces_python=first.forces_python or second.forces_python,
        commutes=first.commutes and second.commutes,
        **{name: joined(getattr(first, name), getattr(second, name)) for name in ("setup", "enclosed", "declaration")},
        **{name: getattr(first, name) + getattr(second, name) for name in ("changes", "definitions", "parameters")},
    )


def _draw_features(random, races):
    may_force_python, count, drawn = random.random() < _SHARE_THAT_MAY_FORCE_PYTHON, random.randint(1, 5), []
    while len(drawn) < count:
        feature = _draw_feature(random, may_force_python)
        if (
            (may_force_python or not feature.forces_python)
            and (feature.commutes or not races)
            and sum(other.adds_operators for other in (*drawn, feature)) <= _MOST_THAT_ADD_OPERATORS
        ):
            drawn.append(_numbered(feature, len(drawn) + 1))
    if count > 1 and random.random() < 0.2:
        drawn[:2] = [_nested(random, *drawn[:2])]
    return tuple(drawn)


def _draw_call(random, races, is_first):
    def tensor():
        return f"data({random.choice((0, 1, 2, 2, 3, 3, 3, 4, 4, 5, 7))}, {random.choice((-3, -1, 0, 1, 1))})"

    if races and random.random() < 0.5:
        calls = ", ".join(f"lambda: fast({tensor()}ARGUMENTS)" for _ in range(3))
        return Step(f"result = in_threads({calls})", calls=3)
    setup = "" if not is_first and random.random() < 0.15 else f"x = {tensor()}; "
    if setup and random.random() < 0.08:
        setup += f"{random.choice(_ODD_ARGUMENTS)}; "
    call = "in_threads(lambda: fast(xARGUMENTS))" if random.random() < 0.04 else "fast(xARGUMENTS)"
    return Step(f"{setup}result = {call}", calls=1)


def _draw_change(random, program):
    owners = [feature for feature in program.features if feature.changes]
    if owners and random.random() < 0.88:
        owner = random.choice(owners)
        return Step(random.choice(owner.changes), owner=owner)
    return Step(random.choice(_GRAD_MODES + (_MODULE_CHANGES + _TOP_HOOKS) * (program.base == "nn.Module")))


def _draw_about_tensors(random, base, entry):
    drawing = tensors.Drawing(random)
    drawn = drawing.features()
    if random.random() < 0.3 and not (other := _draw_feature(random, may_force_python=True)).adds_operators:
        drawn += (other,)
    drawn = tuple(_numbered(feature, number) for number, feature in enumerate(drawn))
    program, steps = Program(entry, base, _FIRSTS[0], _LASTS[0], drawn, ()), []
    for _ in range(random.randint(2, 4)):
        steps += drawing.call(), *drawing.after_a_call()
        if any(feature.changes for feature in drawn) and random.random() < 0.5:
            steps.append(_draw_change(random, program))
    return program._replace(steps=(*steps, drawing.call()))


def draw_program(seed):
    random = Random(seed)
    base, entry = random.choice(_ENTRIES)
    if seed % 3 == 0:
        return _draw_about_tensors(random, base, entry)
    races = random.random() < _SHARE_WITH_RACING_THREADS
    program = Program(entry, base, random.choice(_FIRSTS), random.choice(_LASTS), _draw_features(random, races), ())
    count, steps = random.randint(6, 12), []
    for left in range(count, 0, -1):
        if steps and left > 1 and random.random() < (0.6 if steps[-1].calls else 0.15):
            steps.append(_draw_change(random, program))
        else:
            steps.append(_draw_call(random, races, not any(step.text.startswith("x =") for step in steps)))
    return program._replace(steps=tuple(steps))
