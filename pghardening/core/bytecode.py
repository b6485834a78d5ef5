"""Reads from a function's bytecode what a stack does not show."""

from __future__ import annotations

import dis
import sys
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_OF_A_CALL = "CALL", "CALL_METHOD", "PRECALL", "PUSH_NULL"


class _Instruction(NamedTuple):
    offset: int
    line: int
    jumps_to: int | None
    name: str  # of the attribute or method that it looks up, if any
    is_of_a_call: bool  # without arguments


@lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[_Instruction]:
    lines = dict(dis.findlinestarts(code))
    line = code.co_firstlineno
    found = []
    for each in dis.get_instructions(code):
        if each.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12):
            break  # the exception handlers come last, and jump back without being loops
        line = lines.get(each.offset) or line
        is_jump = each.opcode in dis.hasjrel or each.opcode in dis.hasjabs
        name = each.argval if each.opname in ("LOAD_ATTR", "LOAD_METHOD") else ""
        is_of_a_call = each.opname in _OF_A_CALL and not each.arg
        found.append(_Instruction(each.offset, line, each.argval if is_jump else None, name, is_of_a_call))
    return found


@lru_cache(maxsize=256)
def _loops(code: CodeType) -> dict[int, int]:
    """Returns the last line of each loop, by its first. A loop is what lies between a backward jump and its target."""
    instructions = _instructions(code)
    loops: dict[int, int] = {}
    for jump in instructions:
        if jump.jumps_to is not None and jump.jumps_to < jump.offset:
            lines = [each.line for each in instructions if jump.jumps_to <= each.offset <= jump.offset]
            loops[min(lines)] = max(*lines, loops.get(min(lines), 0))
    return loops


def loops_round(code: CodeType, line: int) -> list[int]:
    """Returns the first line of each loop that holds this line."""
    return sorted(first for first, last in _loops(code).items() if first <= line <= last)


def methods_on(code: CodeType, line: int) -> set[str]:
    return {each.name for each in _instructions(code) if each.line == line and each.name}


def method_in_progress(code: CodeType, offset: int) -> str:
    """Returns the method that a frame at this offset is calling without arguments, if it is."""
    done = [each for each in _instructions(code) if each.offset <= offset]
    if not done or not done[-1].is_of_a_call:
        return ""
    return next((each.name for each in reversed(done) if not each.is_of_a_call), "")
