"""Formats parts of messages, and keeps them short at any number of ranks."""

from __future__ import annotations

from typing import Any, Iterable, Sequence


def runs(numbers: Iterable[int]) -> list[list[int]]:
    """Packs numbers as arguments of range(), in their order. A group of any size is usually one run."""
    if isinstance(numbers, range) and numbers:
        return [[numbers.start, numbers.stop, numbers.step]]
    packed: list[list[int]] = []
    for number in numbers:
        if packed:
            start, stop, step = packed[-1]
            if stop - start == step and number != start:
                packed[-1] = [start, 2 * number - start, number - start]
                continue
            if number == stop:
                packed[-1][1] += step
                continue
        packed.append([number, number + 1, 1])
    return packed


def unpack(packed: Iterable[Sequence[int]]) -> list[int]:
    return [number for run in packed for number in range(*run)]


def numbers(values: Iterable[int], most: int = 8) -> str:
    """Formats as '1, 2, 5-90'. Only long spans are folded, so that a search for one rank of a small job finds it."""
    ordered = list(values)
    spans: list[list[int]] = []
    for value in ordered:
        if spans and spans[-1][-1] == value - 1:
            spans[-1].append(value)
        else:
            spans.append([value])
    words: list[str] = []
    for span in spans:
        if len(span) > 4:
            words.append(f"{span[0]}-{span[-1]}")
        else:
            words += map(str, span)
    if len(words) > most:
        words[most:] = [f"... ({len(ordered)} in all)"]
    return ", ".join(words)


def ranks(values: Iterable[int]) -> str:
    ordered = sorted(set(values))
    return f"rank{'' if len(ordered) == 1 else 's'} {numbers(ordered)}"


def ranks_on_hosts(values: Iterable[int], hosts: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(hosts))
    more = f" and {len(distinct) - 3} more hosts" if len(distinct) > 3 else ""
    return f"{ranks(values)} ({', '.join(distinct[:3])}{more})" if distinct else ranks(values)


def listing(values: Sequence[Any], most: int = 12) -> str:
    rest = f", ... ({len(values)} in all)" if len(values) > most else ""
    return f"[{', '.join(map(repr, values[:most]))}{rest}]"


def names(values: Sequence[str], most: int = 4) -> str:
    """Formats as '`a`, `b` and 7 more'."""
    more = f" and {len(values) - most} more" if len(values) > most else ""
    return ", ".join(f"`{printable(name)}`" for name in values[:most]) + more


def columns(*parts: str) -> str:
    return "  ".join(filter(None, parts))


def one_line(lines: str) -> str:
    return "; ".join(" ".join(each.split()) for each in lines.splitlines()).replace(":; ", ": ")


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def capped(lines: Sequence[str], most: int, noun: str) -> list[str]:
    if len(lines) <= most:
        return list(lines)
    return [*lines[:most], f"  ... and {len(lines) - most} more {noun}"]


def printable(words: str, most: int = 200) -> str:
    """Returns one bounded line. Control characters are escaped, so none can fake a line or steer a terminal."""
    line = " ".join(words[: 4 * most].split())[:most]
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)


def cause(error: BaseException, most: int = 400) -> str:
    """Formats an error as one line. A long message loses its middle, since the useful facts are often at the end."""
    words = f"{type(error).__name__}: {error}"
    whole = printable(words, most + 1)
    if len(whole) <= most and len(words) <= 4 * most:
        return whole
    head = whole[: most // 3]
    return f"{head} ... {printable(words[-4 * most :], 4 * most)[len(head) + 5 - most :]}"


def size(count: float) -> str:
    return f"{count / (1 << 30):.1f} GiB" if count >= 1 << 30 else f"{count / (1 << 20):.0f} MiB"
