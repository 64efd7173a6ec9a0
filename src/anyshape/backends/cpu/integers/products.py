"""Each processor's instructions for one step of an integer tile: a lane adds the products of two words' elements."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from anyshape.backends.llvm.ir import Value, type_of
from anyshape.backends.llvm.target import Target
from anyshape.ops.quantization import LEVELS, UNSIGNED_OFFSET


class Products(NamedTuple):
    rows: int  # The most whose sums fit in the registers beside the temporaries.
    add: Callable[[Value, Value, Value], Value]  # It takes the sums, the weights and the activations, all as words.
    sums_in_lane: int = 1


def products_for(target: Target, bits: int) -> Products:
    if not target.is_x86:
        if bits == 16:
            return Products(3, _widening, 2)
        return Products(6, _arm_dot) if "dotprod" in target.extensions else Products(4, _arm_pairs)
    if target.has_vnni:
        return Products(6, partial(_vnni, "vpdpbusd" if bits == 8 else "vpdpwssd"))
    return Products({"avx512": 6, "avx2": 5, "sse2": 4}[target.name], _byte_pairs if bits == 8 else _word_pairs)


def reinterpreted(x: Value, element: str) -> Value:
    lanes = x.lanes * int(x.element[1:]) // int(element[1:])
    return x.function.emit(f"bitcast {x} to {type_of(element, lanes)}", element, lanes)


def _vnni(name: str, sums: Value, weights: Value, activations: Value) -> Value:
    return sums.function.call(
        f"llvm.x86.avx512.{name}.{32 * sums.lanes}", [sums, weights, activations], "i32", sums.lanes
    )


def _word_pairs(sums: Value, weights: Value, activations: Value) -> Value:
    name = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}[sums.lanes]
    factors = [reinterpreted(x, "i16") for x in (weights, activations)]
    return sums + sums.function.call(f"llvm.x86.{name}", factors, "i32", sums.lanes)


def _byte_pairs(sums: Value, weights: Value, activations: Value) -> Value:
    name = {16: "avx512.pmaddubs.w.512", 8: "avx2.pmadd.ub.sw"}[sums.lanes]
    factors = [reinterpreted(x, "i8") for x in (weights, activations)]
    pairs = sums.function.call(f"llvm.x86.{name}", factors, "i16", 2 * sums.lanes)
    return _word_pairs(sums, pairs, pairs.like(1))


def _arm_dot(sums: Value, weights: Value, activations: Value) -> Value:
    factors = [reinterpreted(x, "i8") for x in (weights, activations)]
    return sums.function.call("llvm.aarch64.neon.sdot.v4i32.v16i8", [sums, *factors], "i32", 4)


def _arm_pairs(sums: Value, weights: Value, activations: Value) -> Value:
    one, other = (reinterpreted(x, "i8").cast("sext", "i16") for x in (weights, activations))
    products = one * other
    halves = [products.shuffle(range(8)), products.shuffle(range(8, 16))]
    pairs = sums.function.call("llvm.aarch64.neon.addp.v8i16", halves, "i16", 8)
    return sums + sums.function.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", [pairs], "i32", 4)


def _widening(sums: Value, weights: Value, activations: Value) -> Value:
    one, other = (reinterpreted(x, "i16").cast("sext", "i32") for x in (weights, activations))
    return sums + one * other


def levels_of(codes: Value, target: Target) -> tuple[Value, Value]:
    """Returns the bytes that the low and the high four bits of a vector of words stand for, as a panel holds them."""
    lanes, offset = 4 * codes.lanes, UNSIGNED_OFFSET * target.integer_layout.is_unsigned
    signed = ((level + offset + 128) % 256 - 128 for level in LEVELS * (lanes // len(LEVELS)))
    table = Value(codes.function, f"<{', '.join(f'i8 {level}' for level in signed)}>", "i8", lanes)
    name = {"avx512": "x86.avx512.pshuf.b.512", "avx2": "x86.avx2.pshuf.b", "neon": "aarch64.neon.tbl1.v16i8"}[
        target.name
    ]

    def looked_up(words: Value) -> Value:
        places = reinterpreted(words & 0x0F0F0F0F, "i8")
        return reinterpreted(codes.function.call(f"llvm.{name}", [table, places], "i8", lanes), "i32")

    return looked_up(codes), looked_up(codes >> 4)
