import json
import random
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

import anyshape
from anyshape.dispatch import Alias, Key, adjust_keys, fallthrough, register_fallback
from anyshape.dispatch.keys import autograd_key_of
from anyshape.dispatch.table import Table
from anyshape.errors import ArgumentError, SchemaError, UnsupportedError

ROWS = json.loads((Path(__file__).parent / "cases" / "dispatch_tables.json").read_text())
TABLES = {frozenset(row["registered"]): row.get("table") for row in ROWS}
EXPLICIT, IMPLICIT = "CompositeExplicitAutograd", "CompositeImplicitAutograd"
AUTOGRAD_CPU = Key.AutogradCPU.bit | Key.CPU.bit


def tensor_with(keys):
    x = anyshape.tensor([0.0])
    x._keys = keys
    return x


def saying(word):
    return lambda *arguments: word


@pytest.fixture
def op(define):
    return define("t::f(Tensor? x=None) -> str")


@pytest.fixture
def visible_fallbacks():
    with register_fallback("Autograd", saying("fallback")), register_fallback("Meta", saying("fallback")):
        yield


def answer(op, x):
    try:
        return op(x)
    except UnsupportedError as error:
        assert f"t::f for {Key(x._keys.bit_length()).name}" in error.cause
        return error.cause.split()[-1]


@pytest.mark.parametrize("seed", range(2))
def test_every_recorded_table_holds_after_each_registration_and_removal(op, visible_fallbacks, seed):
    rng = random.Random(seed)
    tensors = {name: tensor_with(Key[name].bit) for name in ROWS[0]["table"]}
    handles, compared = {}, set()

    def check():
        if (expected := TABLES.get(frozenset(handles))) is not None:
            assert {name: answer(op, x) for name, x in tensors.items()} == expected, list(handles)
            assert op.table().items() >= expected.items()
            compared.add(frozenset(handles))

    refusals = 0
    for row in ROWS:
        for name in rng.sample(row["registered"], len(row["registered"])):
            if {name, *handles} >= {EXPLICIT, IMPLICIT}:
                assert row.get("rejected")
                with pytest.raises(SchemaError, match="t::f cannot have both"):
                    op.register(name, saying(name))
                refusals += 1
            else:
                handles[name] = op.register(name, saying(name))
            check()
        for name in rng.sample(list(handles), len(handles)):
            handles.pop(name).remove()
            check()
    assert (len(compared), refusals) == (384, 128)


def test_the_stored_table_always_equals_a_full_recomputation(op):
    rng, handles = random.Random(0), []
    keys = [*Key, Alias.Autograd, Alias.CompositeImplicitAutograd]
    with ExitStack() as stack:
        for _ in range(300):
            kernel = rng.choice([fallthrough, saying("")])
            if len(handles) > rng.randrange(8):
                handles.pop(rng.randrange(len(handles))).remove()
            else:
                register = register_fallback if rng.random() < 0.1 else op.register
                handles.append(stack.enter_context(register(rng.choice(keys), kernel)))
            stored, fresh = op._table, Table("t::f")
            fresh.registered = stored.registered
            for key in Key:
                fresh._recompute(key)
            assert vars(stored) == vars(fresh)


def test_only_a_backend_kernel_triggers_a_fix_up(op, monkeypatch):
    fix_ups, fix_up = [], op._table._fix_up
    monkeypatch.setattr(op._table, "_fix_up", lambda key: (fix_ups.append(key), fix_up(key)))
    for key, *entries, total in [
        (IMPLICIT, IMPLICIT, IMPLICIT, IMPLICIT, 0),
        ("CPU", "CPU", "fallback", IMPLICIT, 1),
        ("Autograd", "CPU", "Autograd", IMPLICIT, 1),
        ("Undefined", "CPU", "Autograd", IMPLICIT, 1),
        ("Tracer", "CPU", "Autograd", IMPLICIT, 1),
        ("AutogradOther", "CPU", "Autograd", IMPLICIT, 1),
    ]:
        op.register(key, saying(key))
        assert [op.table()[name] for name in ("CPU", "AutogradCPU", "AutogradCUDA")] == entries
        assert fix_ups == [Key.AutogradCPU] * total


def test_only_a_backend_has_an_autograd_key():
    found = {key.name: autograd_key_of(key).name for key in (*Key, *Alias) if autograd_key_of(key) is not None}
    assert found == {"CPU": "AutogradCPU", "CUDA": "AutogradCUDA", "Meta": "AutogradMeta", "Custom": "AutogradOther"}


def test_a_custom_kernel_beside_an_implicit_composite_is_ambiguous_under_autograd(op):
    x = tensor_with(Key.AutogradOther.bit | Key.Custom.bit)
    op.register(IMPLICIT, saying("composite"))
    op.register("Autograd", saying("autograd"))
    with op.register("Custom", saying("custom")):
        assert answer(op, x) == op.table()["AutogradOther"] == "ambiguous"
        with op.register("AutogradOther", saying("direct")):
            assert op(x) == "direct"
    assert op(x) == "composite"


def test_the_newest_kernel_wins_and_removal_in_any_order_restores(op):
    x = tensor_with(Key.CPU.bit)
    same = saying("same")
    first, second, third = (op.register("CPU", kernel) for kernel in (same, saying("second"), same))
    assert op(x) == "same"
    third.remove()
    third.remove()
    assert op(x) == "second"
    first.remove()
    assert (op(x), op.has_kernel("CPU")) == ("second", True)
    second.remove()
    assert (answer(op, x), op.has_kernel(Key.CPU)) == ("missing", False)


@pytest.mark.parametrize("composite", [EXPLICIT, IMPLICIT])
def test_a_call_without_keys_needs_a_composite(op, composite):
    op.register("CPU", saying("cpu"))
    with pytest.raises(UnsupportedError, match="t::f for Undefined is missing"):
        op()
    op.register(composite, saying("composite"))
    assert op() == op(tensor_with(0)) == "composite"
    assert not op.has_kernel("CUDA")


def test_a_call_takes_the_highest_key_of_all_its_tensors(define):
    op = define("t::g(Tensor a, Tensor? b=None, Tensor?[] c=[], *, Tensor[][]? d=None) -> str")
    for key in ("CPU", "CUDA"):
        op.register(key, saying(key))
    undefined, cpu, cuda = tensor_with(0), tensor_with(Key.CPU.bit), tensor_with(Key.CUDA.bit)
    assert op(cpu) == op(undefined, cpu) == op(cpu, undefined, [None]) == "CPU"
    assert op(cuda, cpu) == op(cpu, cuda) == op(cpu, c=[None, cuda]) == op(cpu, d=[[], [cuda]]) == "CUDA"
    assert op.call_bound([cpu, None, [], [[cuda]]]) == "CUDA"


def test_included_and_excluded_keys_last_one_block_of_one_thread(op):
    for key in ("CPU", "AutogradCPU"):
        op.register(key, saying(key))
    x, elsewhere = tensor_with(Key.CPU.bit), []
    with adjust_keys(include=Key.AutogradCPU.bit):
        assert op(x) == op.call_bound([x]) == "AutogradCPU"
        with adjust_keys(exclude=Key.AutogradCPU.bit):
            assert op(x) == op.call_bound([x]) == op(tensor_with(AUTOGRAD_CPU)) == "CPU"
        thread = threading.Thread(target=lambda: elsewhere.append(op(x)))
        thread.start()
        thread.join()
    assert [op(x), *elsewhere] == ["CPU", "CPU"]


def test_a_fallback_gets_the_boxed_call_and_may_redispatch(op):
    x, seen = tensor_with(Key.Custom.bit | Key.CPU.bit), []

    def fallback(operator, keys, arguments):
        seen.append((operator, keys, [id(argument) for argument in arguments]))
        return "around " + operator.redispatch(keys, Key.Custom, arguments)

    op.register("CPU", saying("cpu"))
    with register_fallback("Custom", fallback):
        assert op(x) == "around cpu"
        with register_fallback("Custom", fallthrough):
            assert op(x) == "cpu"
    assert seen == [(op, x._keys, [id(x)])]
    assert answer(op, x) == "missing"


def test_a_fallthrough_kernel_skips_its_key(op):
    x = tensor_with(AUTOGRAD_CPU)
    op.register("CPU", saying("cpu"))
    op.register("Autograd", saying("autograd"))
    with op.register("AutogradCPU", fallthrough):
        assert op(x) == "cpu"
    assert op(x) == "autograd"


def test_falling_through_every_key_is_an_error(op):
    op.register(IMPLICIT, fallthrough)
    with pytest.raises(UnsupportedError, match="t::f for Undefined is missing"):
        op(tensor_with(AUTOGRAD_CPU))


def test_the_meta_fallback_names_the_operator(op):
    with pytest.raises(UnsupportedError, match=r"t::f.*Meta"):
        op(tensor_with(Key.Meta.bit))


def test_an_unknown_key_lists_the_valid_ones(op):
    for register in (op.register, register_fallback):
        with pytest.raises(ArgumentError, match=rf"no dispatch key 'cpu'.* CPU, .*{IMPLICIT}"):
            register("cpu", saying(""))
        with pytest.raises(ArgumentError, match="must be callable, not int"):
            register("CPU", 3)
