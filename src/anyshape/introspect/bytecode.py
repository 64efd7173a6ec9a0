"""Reads the instruction that the user's code is running, and its source text, so that messages can quote it."""

from __future__ import annotations

import ast
import dis
import linecache
from functools import lru_cache
from types import CodeType, FrameType

from anyshape.introspect.frames import user_frame

_TESTS_TRUTH = ("POP_JUMP", "JUMP_IF", "TO_BOOL", "UNARY_NOT")
_STORES = ("STORE_FAST", "STORE_DEREF", "STORE_NAME", "STORE_GLOBAL")
_TRUTH_FUNCTIONS = ("bool", "check", "_check")


def running_expression() -> str | None:
    """Returns the source of the expression that is being evaluated, or whose truth is being tested."""
    text = _running_source()
    return text and (_tested_argument(text) or text)


def tested_expression() -> str | None:
    """Returns the source of the user's running test, or None if an operator is asking and not the user's code."""
    _, steps, position = running_instruction()
    text = _running_source()
    return text and (text if _tests_truth(steps[position]) else _tested_argument(text))


def _tests_truth(step: dis.Instruction) -> bool:
    """Returns whether the instruction takes a truth value. From Python 3.13 on, a comparison can do so itself."""
    return step.opname.startswith(_TESTS_TRUTH) or (step.opname == "COMPARE_OP" and step.argrepr.startswith("bool("))


def _tested_argument(text: str) -> str | None:
    """Returns the source of `x` in `bool(x)` or `anyshape.check(x)`."""
    try:
        call = ast.parse(text, mode="eval").body
    except SyntaxError:  # The file has changed since it was imported.
        return None
    if isinstance(call, ast.Call) and call.args:
        *owners, name = ast.unparse(call.func).split(".")
        if name in _TRUTH_FUNCTIONS and owners in ([], ["anyshape"], ["torch"]):
            return ast.get_source_segment(text, call.args[0])
    return None


def _running_source() -> str | None:
    code, steps, position = running_instruction()
    if code is None:
        return None
    while position and steps[position].opname.startswith((*_TESTS_TRUTH, "EXTENDED_ARG")):
        position -= 1
    first, last, start, end = steps[position].positions or (None,) * 4
    if first is None or last is None or start is None or end is None:
        return None
    lines = [linecache.getline(code.co_filename, number).encode() for number in range(first, last + 1)]
    lines[-1] = lines[-1][:end]
    lines[0] = lines[0][start:]
    return " ".join(line.decode(errors="replace").strip() for line in lines).strip() or None


def assigned_names() -> list[str]:
    """Returns the names of the variables, if any, that the running expression is about to be assigned to."""
    _, steps, position = running_instruction()
    following = [step for step in steps[position + 1 : position + 40] if step.opname != "COPY"]
    count = 1
    if following and following[0].opname == "UNPACK_SEQUENCE":
        count = following.pop(0).argval
    stores = [step.argval for step in following[:count] if step.opname in _STORES]
    return stores if len(stores) == count else []


def running_instruction(frame: FrameType | None = None) -> tuple[CodeType | None, list[dis.Instruction], int]:
    frame = frame or user_frame()
    if frame is None:
        return None, [], 0
    steps = _instructions(frame.f_code, id(frame.f_code))
    position = max(number for number, step in enumerate(steps) if step.offset <= frame.f_lasti)
    # Python 3.11 may make a call from the instruction before it.
    return frame.f_code, steps, position + (steps[position].opname == "PRECALL")


@lru_cache(maxsize=64)
def _instructions(code: CodeType, identity: int) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "NOT_TAKEN"]  # Python 3.14 marks branches.
