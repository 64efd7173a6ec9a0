"""Programs about weights, views and gradients. There are few networks, so that the disk cache has their graphs.

In these texts WEIGHT stands for one of the network's weights, ONE and OTHER for results of the last call, and VALUE for
a small whole number. The variety is in views and in the steps, which need no new graph.
"""

import re
from typing import NamedTuple

from fuzz_python.programs import Feature, Step, joined

DEFINITIONS = """\
def whole(*sizes):
    return (torch.arange(math.prod(sizes)) * 2 % 7 % 3 - 1.0).reshape(sizes).clone()

def filled(layer):
    for weight in layer.parameters():
        weight.data = whole(*weight.shape)
    return layer

def corner(tensor, number):
    return tuple((size - 1) * number // 7 for size in tensor.shape)

def descend(weight, gradient, **options):
    from torch.optim.sgd import sgd
    step = torch.empty_like(weight).copy_(torch.ones(()) if gradient is None else gradient.sign())
    options |= dict(lr=1, weight_decay=0, momentum=0, dampening=0, nesterov=False, maximize=False)
    sgd([weight], [step], [None], **options)

def tensors_in(result):
    return [part for part in (result[0], *result[2]) if isinstance(part, torch.Tensor)]

def pick(number):
    return results[number % len(results)]

def loss(*parts):
    return sum((part * (whole(*part.shape) + 2)).sum() for part in parts)

def plain(*gradients):
    return [None if part is None else part.detach().contiguous().clone() for part in gradients]

def penalise(gradient):
    if x.numel():  # Eager's convolution of an empty batch has no second derivative, where others have zeros.
        (gradient.square().sum() + torch.zeros((), requires_grad=True)).backward()

def noting(name):
    def hook(gradient):  # PyTorch leaves open the order in which the hooks of different tensors run.
        notes[name].extend(plain(gradient))
        notes[name].sort(key=lambda x: ((), []) if x is None else (x.shape, x.nan_to_num().flatten().tolist()))
    return hook

results, earlier, aliases, notes = [], [], {}, {'result': [], 'weight': []}"""


class Network(NamedTuple):
    setup: str  # It makes the module `net`.
    body: str
    weights: tuple


def _holding(weight, body):
    return Network(f"net = nn.Module()\nnet.weight = nn.Parameter({weight})", body, ("net.weight",))


def _layer(layer, body):
    return Network(f"net = {layer}", body, ("net.weight", "net.weight", "net.bias"))


# A weight of 272 by 4 elements is just over 4 KiB, as is a filter of 32 by 4 by 3 by 3.
_IMAGE = "y = net(x[:, :, None, None].expand(-1, -1, 3, 3)).flatten(1)"
_WITH_WEIGHTS = (
    _layer("filled(nn.Linear(4, 4))", "y = net(x)"),
    _layer("filled(nn.Linear(4, 272))", "y = net(x)"),
    _layer("filled(nn.Linear(4, 272))", "y = net(x)"),
    _layer("filled(nn.Conv2d(4, 4, 3)).to(memory_format=torch.channels_last)", _IMAGE),
    _layer("filled(nn.Conv2d(4, 32, 3)).to(memory_format=torch.channels_last)", _IMAGE),
    _holding("whole(4, 4).T", "y = x @ net.weight"),
    _holding("whole(272, 4).T", "y = x @ net.weight"),
    _holding("whole(4, 544)[:, ::2]", "y = x @ net.weight"),
    _holding("whole(4, 272)", "y = x @ (net.weight * 2)"),
    _holding("torch.from_numpy(whole(4, 272).numpy().copy())", "y = x @ net.weight"),
    _holding("torch.tensor(2.0)", "y = x * (net.weight + 1)"),
    _holding("whole(272, 4)", "y = x + net.weight.sum(0)"),
    Network(
        "net, flat = nn.Module(), whole(5, 272)\nnet.weight, net.bias = nn.Parameter(flat[1:]), nn.Parameter(flat[0])",
        "y = x @ net.weight + net.bias",
        ("net.weight", "net.bias"),
    ),
)

_TWO_LAYERS = "net = filled(nn.ModuleDict({'a': nn.Linear(4, 4), 'b': nn.Linear(4, 4)}))"
_WITH_GRADIENTS = tuple(
    Network(_TWO_LAYERS, body, ("net.a.weight", "net.a.bias", "net.b.weight"))
    for body in (
        "h = net.a(x).relu()\ny = net.b(h)\nout.append(h)",
        "h = net.a(x)\ny = net.b(h * h)\nout.append(h)",
        "h = net.a(x)\ny = net.b(h)\nout.append(h * x)",
        "h = net.a(x)\ny = net.b(h)\nout += [h, y.sum(1)]",
        "y = net.a(x)\nout.append(net.b(x))",
        "y = net.a(x)\nout += [x * 2, y > 0]",
        "y = net.a(net.a(x)) * x",
        "h = net.a(x)\ny = net.b(h.detach())\nout.append(h)",
        "h = net.a(x)\ny = net.b(h.data) + h\nout.append(h.detach())",
        "with torch.no_grad():\n    h = net.a(x)\ny = net.b(h)\nout.append(h)",
        "h = net.a(x)\nwith torch.no_grad():\n    h += 1\ny = net.b(h)",
        "h = net.a(x)\nh[:, 0] = 0\ny = net.b(h)\nout.append(h)",
        "net.b.requires_grad_(False)\ny = net.b(net.a(x))\nnet.b.requires_grad_(True)",
        "net.a.requires_grad_(False)\nh = net.a(x)\ny = net.b(h)\nout.append(h)",
        "with torch.enable_grad():\n    y = net.a(x)\nout.append(net.b(y))",
        "y = net.a(x.requires_grad_()) * x\nout += torch.autograd.grad(y.sum(), x, create_graph=True)",
        "h = x.detach().requires_grad_()\ny = net.a(h) * h\nout += torch.autograd.grad(y.sum(), h, retain_graph=True)",
        "y = net.a(x) * x\nout += torch.autograd.grad(y.sum(), net.a.weight, create_graph=True)",
    )
)

_WITH_WRITES = tuple(
    Network("net = nn.Module()\nnet.register_buffer('weight', whole(4, 4))", body, ("net.weight",))
    for body in (
        "y = x * 2",
        "y = x.T * 2",
        "y = x + net.weight[0]",
        "y = x.add_(1) * 2",
        "x[:, 0] = 1",
        "net.weight.add_(1)",
        "out.append(y[:, 1:])\ny[:, 1] = 0",
        "out += y.chunk(2, 1)\ny = x + 1",
        "out.append(y.T[1:])\ny = x + 1",
    )
)

_VIEWS = (
    *("IT", "IT[...]", "IT[None]", "IT[1:]", "IT[..., ::2]", "IT[..., 1]", "IT[:1].expand(2, *IT.shape[1:])"),
    *(
        "IT.transpose(0, -1)",
        "IT.transpose(0, -1)[1:]",
        "IT.flatten()",
        "IT.reshape(-1)[1:]",
        "IT.unflatten(-1, (2, 2, -1))",
    ),
    *("IT.contiguous()", "IT.transpose(0, -1).contiguous()", "IT.detach()", "IT.data", "IT.detach()[1:]", "IT.float()"),
    *("IT.diagonal()", "IT.unfold(-1, 2, 2)", "IT.chunk(2, -1)[1]", "IT.unbind(-1)[0]"),
)
_VIEW_USES = (
    *(Feature("out.append(VIEW)"),) * 5,
    # Eager says that a view made under `no_grad` requires grad, although it passes none on. So this makes no view.
    Feature("with torch.no_grad():\n    out.append(IT.contiguous())"),
    Feature("self.kept$ = VIEW", "model.kept$ = data(2, 0)", ("model.kept$.data.add_(1)",), parameters=("self",)),
    Feature("out.append(kept$[0])\nkept$[0] = VIEW", "kept$ = [data(2, 0)]", ("kept$[0].data.add_(1)",)),
    Feature("kept$.append(VIEW)", "kept$ = []", ("kept$[-1].data.add_(1)", "kept$.clear()")),
)

_ARGUMENTS = (
    *("data(ROWS, VALUE)",) * 6,
    "data(ROWS, VALUE).T.contiguous().T",
    "(source := whole(4, ROWS)).T",
    "(source := whole(ROWS, 8))[:, ::2]",
    "(source := whole(ROWS + 1, 6))[1:, 1:5]",
    "(source := whole(4)).expand(ROWS, 4)",
)

# Each is a way to reach a weight's memory, and a way to write through it. IT stands for what the first gives.
_ALIASES = ("WEIGHT.data", "WEIGHT.detach()", "WEIGHT.data[None]", "torch.from_dlpack(WEIGHT.detach())")
_ALIASES += ("WEIGHT.detach().numpy()", "np.from_dlpack(WEIGHT.detach())", "torch.from_numpy(WEIGHT.detach().numpy())")
_THROUGH_AN_ALIAS = ("IT[corner(IT, NUMBER)] += 1", "IT[corner(IT, NUMBER)] = VALUE", "IT[...] *= -1")
_WRITES = (
    "WEIGHT.data.clamp_(max=0)",
    "with torch.no_grad(): WEIGHT[corner(WEIGHT, NUMBER)] += 1",
    "WEIGHT.data = WEIGHT.data + 1",
    "WEIGHT.data = whole(*WEIGHT.shape) * VALUE",
    "WEIGHT.data = WEIGHT.data.transpose(0, -1).contiguous().transpose(0, -1)",
    "with torch.no_grad(): WEIGHT.set_(WEIGHT - 1)",
    "WEIGHT.untyped_storage().copy_(torch.ones(WEIGHT.untyped_storage().nbytes() // 4).untyped_storage())",
    "with torch.no_grad(): descend(WEIGHT, WEIGHT.grad, foreach=False)",
    "with torch.no_grad(): descend(WEIGHT, WEIGHT.grad, foreach=True)",
    "with torch.no_grad(): descend(WEIGHT, WEIGHT.grad, fused=True)",
    "nn.utils.vector_to_parameters(vector := whole(WEIGHT.numel() + 1)[1:], [WEIGHT]); aliases['WEIGHT'] = vector",
    "net.load_state_dict({name: -part for name, part in net.state_dict().items()})",
    "aliases.clear()",
)
_THROUGH_A_RESULT = (
    "ONE.data.add_(1)",
    "ONE.data[corner(ONE, NUMBER)] = VALUE",
    "ONE.detach().numpy()[...] = VALUE",
    "with torch.no_grad(): ONE.add_(1)",
    "ONE.mul_(2)",
    "earlier[0].data.add_(1)",
    "x.data.add_(1)",
    "results, earlier = [], []",
)
_BEFORE_A_BACKWARD = (
    "ONE.retain_grad()",
    "ONE.retain_grad()",
    "ONE.register_hook(noting('result'))",
    "ONE.register_hook(lambda gradient: gradient * 2)",
    "WEIGHT.register_hook(noting('weight'))",
    "WEIGHT.register_hook(lambda gradient: -gradient)",
    "WEIGHT.data.add_(1)",
    "WEIGHT.data = WEIGHT.data + 1",
    "if ONE.requires_grad: ONE.mul_(2)",
)
_ALL = "*(part for part in results if part.requires_grad)"
_BACKWARDS = (
    f"loss({_ALL}).backward()",
    f"loss({_ALL}).backward(retain_graph=True)",
    "loss(pick(0)).backward()",
    "loss(ONE).backward(retain_graph=True)",
    "loss(ONE, OTHER).backward(retain_graph=True)",
    "loss(pick(0)).backward(); loss(pick(1)).backward()",
    "loss(pick(0), fast(data(3, VALUE)ARGUMENTS)[0]).backward(retain_graph=True)",
    "loss(ONE).backward(inputs=[WEIGHT], retain_graph=True)",
    "result = plain(*torch.autograd.grad(loss(ONE), OTHER, retain_graph=True, allow_unused=True))",
    "result = plain(*torch.autograd.grad(loss(pick(0)), [ONE, WEIGHT], retain_graph=True, allow_unused=True))",
    "penalise(*torch.autograd.grad(loss(pick(0)), WEIGHT, create_graph=True))",
    "penalise(*torch.autograd.grad(loss(pick(0)), x, create_graph=True))",
)
_BETWEEN_BACKWARDS = (
    "net.zero_grad()",
    "WEIGHT.requires_grad_(not WEIGHT.requires_grad)",
    "with torch.no_grad(): descend(WEIGHT, WEIGHT.grad)",
    "with torch.no_grad(): descend(WEIGHT, WEIGHT.grad)",
)


class Drawing:
    """Draws the features and the steps of one program."""

    def __init__(self, random):
        self._random = random
        self._pool = random.choice((_WITH_WEIGHTS, _WITH_GRADIENTS, _WITH_WRITES))
        self._network = random.choice(self._pool)
        self._trains = self._pool is _WITH_GRADIENTS or random.random() < 0.2
        self._takes_leaves = self._trains and random.random() < (0.9 if self._pool is _WITH_WRITES else 0.5)

    def features(self):
        random, network = self._random, self._network
        setup = joined(network.setup, "model.net = net", f"net.requires_grad_({self._trains})")
        setup = joined(setup, self._filled(self._new_alias()) if random.random() < 0.3 else "")
        count = random.randint(1, 3) if self._pool is _WITH_WRITES else random.random() < 0.3
        return Feature(network.body, setup, definitions=(DEFINITIONS,)), *(self._view() for _ in range(count))

    def call(self):
        random = self._random
        argument = random.choice(_ARGUMENTS).replace("ROWS", str(random.choice((0, 1, 2, 2, 3, 3, 3, 4, 4, 5, 7))))
        if self._takes_leaves:
            argument += random.choice((".requires_grad_()", ".requires_grad_()", ".requires_grad_() * 1"))
        call = "result = fast(xARGUMENTS)"
        call = f"with torch.no_grad(): {call}" if self._trains and random.random() < 0.12 else call
        return Step(self._filled(f"x = {argument}\n{call}\nearlier, results = results, tensors_in(result)"), calls=1)

    def after_a_call(self):
        """Returns what the caller does before its next call."""
        random, texts = self._random, []
        if self._trains and random.random() < 0.8:
            texts += random.choices(_BEFORE_A_BACKWARD, k=random.choice((0, 0, 1, 1, 2)))
            texts += random.choices(_BACKWARDS, k=1)
            texts += random.choices(_BACKWARDS, k="retain_graph" in texts[-1] and random.random() < 0.4)
            texts += random.choices(_BETWEEN_BACKWARDS, k=random.random() < 0.4)
        if random.random() < (0.8 if self._pool is _WITH_WRITES else 0.2):
            texts.append(random.choice(_THROUGH_A_RESULT))
        if random.random() < (0.9 if self._pool is _WITH_WEIGHTS else 0.2):
            texts.append(self._write())
        return [Step(self._filled(text)) for text in texts]

    def _new_alias(self):
        return f"aliases['WEIGHT'] = {self._random.choice(_ALIASES)}"

    def _write(self):
        random = self._random
        write = random.choice(_THROUGH_AN_ALIAS)
        kept = f"if 'WEIGHT' not in aliases: {self._new_alias()}\n" + write.replace("IT", "aliases['WEIGHT']")
        return random.choice((kept, kept, write.replace("IT", random.choice(_ALIASES)), *random.choices(_WRITES, k=2)))

    def _view(self):
        random = self._random
        base, use = random.choice(("x", "x", "y", "y", self._network.weights[0])), random.choice(_VIEW_USES)
        return use._replace(body=use.body.replace("VIEW", random.choice(_VIEWS)).replace("IT", base))

    def _filled(self, text):
        random = self._random
        words = {
            "WEIGHT": random.choice(self._network.weights),
            "ONE": f"pick({random.randrange(6)})",
            "OTHER": f"pick({random.randrange(6)})",
            "NUMBER": random.randrange(8),
            "VALUE": random.choice((-2, -1, 0, 2)),
        }
        return re.sub("|".join(words), lambda found: str(words[found[0]]), text)
