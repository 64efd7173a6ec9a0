"""Each side effect happens once for each call."""

import collections
import contextlib
import io

import torch
from behaviour.comparing import like_eager
from behaviour.models import fixed, grads, mlp, rows, small_mlp
from torch import nn


@like_eager
def test_global_step_counter(compile):
    """A warm-up factor is taken from a global step counter that the function increments."""
    scope = {"step": 0}
    exec("def f(x):\n    global step\n    step += 1\n    return x * min(1.0, step / 10)", scope)
    fast, x = compile(scope["f"]), rows()
    return [fast(x) for _ in range(3)], scope["step"]


@like_eager
def test_nonlocal_counter(compile):
    """A closure counts its calls, and decays by the count."""
    step = 0

    def f(x):
        nonlocal step
        step += 1
        return x / step

    fast, x = compile(f), rows()
    return [fast(x) for _ in range(3)], step


@like_eager
def test_class_attribute_counter(compile):
    """A module anneals by a counter that is kept on its class."""

    class Annealed(nn.Module):
        steps = 0

        def forward(self, x):
            Annealed.steps += 1
            return x * 0.9**Annealed.steps

    fast, x = compile(Annealed()), rows()
    return [fast(x) for _ in range(3)], Annealed.steps


@like_eager
def test_function_attribute_counter(compile):
    """A function counts its calls in an attribute of itself."""

    def f(x):
        f.calls += 1
        return x * f.calls

    f.calls = 0
    fast, x = compile(f), rows()
    return [fast(x) for _ in range(3)], f.calls


@like_eager
def test_first_call_initialises_buffer(compile):
    """ActNorm-style: a closure flag makes only the first call write its statistics to a tensor."""
    mean, state = torch.zeros(16), {"ready": False}

    def f(x):
        if not state["ready"]:
            mean.copy_(x.mean(0))
            state["ready"] = True
        return x - mean

    fast = compile(f)
    return [fast(rows()) for _ in range(3)]


@like_eager
def test_popped_schedule(compile):
    """Each call pops the next noise level from a list that it closes over."""
    levels = [1.0, 0.5, 0.25]
    fast, x = compile(lambda x: x * levels.pop(0)), rows()
    return [fast(x) for _ in range(3)], levels


@like_eager
def test_ring_buffer_closure(compile):
    """A replay buffer's write position is kept in a dict."""
    memory, state = torch.zeros(4, 16), {"at": 0}

    def f(x):
        memory[state["at"]] = x.mean(0)
        state["at"] += 1
        return x

    fast = compile(f)
    for _ in range(3):
        fast(rows())
    return memory


@like_eager
def test_hook_running_mean(compile):
    """A calibration hook keeps a running mean in one dict and its count in another."""
    model, means, counts = mlp(), {"relu": torch.zeros(32)}, {"relu": 0}

    def hook(module, inputs, output):
        counts["relu"] += 1
        means["relu"] = means["relu"] + (output.mean(0) - means["relu"]) / counts["relu"]

    model[1].register_forward_hook(hook)
    fast = compile(model)
    with torch.no_grad():
        for _ in range(4):
            fast(rows())
    return means, counts


@like_eager
def test_hook_counts_calls(compile):
    """Hooks count each layer's calls in a Counter, as profilers and calibrators do."""
    model, calls = mlp(), collections.Counter()
    for layer in model:
        layer.register_forward_hook(lambda m, i, o: calls.update([type(m).__name__]))
    fast = compile(model)
    for _ in range(3):
        fast(rows())
    return dict(calls)


@like_eager
def test_printed_lines(compile):
    """The function prints a line at each call."""

    def f(x):
        print("step")
        return x + 1

    fast = compile(f)
    with contextlib.redirect_stdout(io.StringIO()) as text:
        for _ in range(3):
            fast(rows())
    return text.getvalue()


@like_eager
def test_grad_mode_left_off(compile):
    """The code calls torch.set_grad_enabled(False) without a with block."""

    def f(x):
        torch.set_grad_enabled(False)
        return x + 1

    fast, seen = compile(f), []
    for _ in range(2):
        with torch.enable_grad():
            fast(rows())
            seen.append(torch.is_grad_enabled())
    return seen


@like_eager
def test_hook_identity_by_module(compile):
    """A top-level hook files its activation under the module that it was given."""
    model, kept = mlp(), {}
    model.register_forward_hook(lambda m, i, o: kept.__setitem__(m, o))
    compile(model)(rows())
    return model in kept


@like_eager
def test_hook_to_numpy(compile):
    """A hook keeps activations as NumPy arrays."""
    model, kept = mlp(), []
    model[1].register_forward_hook(lambda m, i, o: kept.append(o.detach().cpu().numpy()))
    compile(model)(rows())
    return kept


@like_eager
def test_zero_grad_inside(compile):
    """The step function calls zero_grad() before its forward."""
    m = mlp()

    def f(x):
        m.zero_grad()
        return m(x).sum()

    fast = compile(f)
    for _ in range(2):
        fast(rows()).backward()
    return grads(m)


@like_eager
def test_hook_added_after_first_call(compile):
    """A hook that keeps a layer's output in a dict is added to a warm model, then removed."""
    model, kept, seen = small_mlp(), {}, []
    fast = compile(model)
    with torch.no_grad():
        fast(fixed(2, 6))
        handle = model[1].register_forward_hook(lambda m, i, out: kept.__setitem__("hidden", out))
        for n in 3, 5, 1:
            seen.append((fast(fixed(n, 6)), kept["hidden"].clone()))
        handle.remove()
        kept.clear()
        return seen, fast(fixed(4, 6)), len(kept)


@like_eager
def test_history_list_grows(compile):
    """Each call appends a statistic to a list on the class, which is read at the end."""

    class Probe(nn.Module):
        history = []  # noqa: RUF012

        def forward(self, x):
            Probe.history.append(x.mean())
            return x.relu()

    fast = compile(Probe())
    return [fast(fixed(n)) for n in (3, 4, 7)], list(Probe.history)


@like_eager
def test_tensor_kept_on_a_function(compile):
    """The code leaves its last activation in an attribute of a plain function."""

    def debug():
        pass

    def step(x):
        debug.last = x.relu()
        return x + 1

    fast = compile(step)
    return [(fast(fixed(n)), debug.last) for n in (3, 5)]
