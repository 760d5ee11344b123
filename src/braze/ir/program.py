"""The Program: what the executor runs. `runtime/executor.h` gives each step's operands."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from braze.ir.host import HostCall
from braze.ir.ops import Fault

ALIGNMENT = 16  # that a kernel's variant may assume: bytes for pointers, elements for sizes


class Step(enum.IntEnum):
    ADD = 0
    MUL = 1
    DIV = 2
    MOD = 3
    MIN = 4
    MAX = 5
    OR = 6
    LESS = 7
    DATA = 8
    SIZE = 9
    STRIDE = 10
    NEW = 11
    VIEW = 12
    WRAP = 13
    FREE = 14
    EXPECT = 15
    DEVICE = 16
    LAUNCH = 17
    NATIVE = 18
    HOST = 19
    READ = 20
    TABLE = 21
    REUSE = 22
    SPARE = 23
    JUMP = 24
    SHARE = 25
    PARTITION = 26
    COPY = 27
    DISPATCH = 28
    ENQUEUE = 29


class Cell(enum.IntEnum):
    """Where a port lives: in a slot, or in a register as one of three kinds of number.

    Packages hold these numbers, and those of `Argument`.
    """

    SLOT = 0
    INT = 1
    FLOAT = 2
    BOOL = 3
    NOWHERE = 4


class Argument(enum.IntEnum):
    """How a library call takes an argument."""

    INTEGER = 0
    REAL = 1
    TENSOR = 2
    UNDEFINED = 3
    SLOT_ADDRESS = 4
    ARRAY = 5
    FLAGS = 6
    OPTIONAL_ARRAY = 7
    REGISTER_ADDRESS = 8
    TEXT = 9
    SOME = 10
    LIST = 11


@dataclass(frozen=True)
class Entry:
    """A loaded kernel. With no `threads` it is a function of the host's."""

    address: int
    threads: int = 0
    shared_bytes: int = 0
    overlaps: bool = False
    owner: object = None  # `address` is valid while this lives


@dataclass(frozen=True)
class Binary:
    """A built kernel: a module for CUDA's driver, or with no `threads` a shared library."""

    image: bytes
    symbol: str
    threads: int = 0
    shared_bytes: int = 0
    ptx: bytes = b""  # the same kernel for later cards, if that was asked for
    overlaps: bool = False  # it waits for earlier kernels itself, so it may start before they end


class Request(Protocol):
    """A record of all that goes into one build: the source and the compiler's settings."""

    def build(self) -> Callable[[], Binary | Entry]:
        """Start building. The result waits for that. An `Entry` exists in this process only."""


@dataclass(frozen=True)
class KernelSlot:
    """One variant of a kernel. With no `binary` it is built on first use."""

    name: str
    faults: tuple[Fault, ...] = ()
    request: Request | None = None  # None: no call can pick it, or there is only a binary
    binary: Binary | Entry | None = None
    device: int = 0  # which GPU
    ahead: bool = False  # it is worth building before any call
    general: int | None = None  # for a rare variant, how many slots on is one that serves as well


@dataclass(frozen=True)
class Program:
    """Steps over 64-bit registers and tensor slots. Ports are pairs of a `Cell` and an index."""

    code: tuple[int, ...]
    registers: tuple[int, ...]  # their values at the start
    slots: int
    constants: Mapping[int, object]  # by slot
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    kernels: tuple[KernelSlot, ...]
    functions: tuple[str, ...]  # of torch's C shim, or the schemas of ops for its dispatcher
    callbacks: tuple[HostCall, ...]


def steps_of(code: Sequence[int]) -> Iterator[tuple[Step, Sequence[int]]]:
    at = 0
    while at < len(code):
        end = at + 2 + code[at + 1]
        yield Step(code[at]), code[at + 2 : end]
        at = end


# A letter for each operand: a register that is written or read, a slot, a kernel, a function, a
# callback or a plain number. The last letter stands for any further operands.
_OPERANDS = {
    **dict.fromkeys(map(Step, range(Step.ADD, Step.DATA)), "wrr"),
    **dict.fromkeys((Step.DATA, Step.SIZE, Step.STRIDE), "ws#"),
    **dict.fromkeys((Step.NEW, Step.REUSE), "s####r"),
    **dict.fromkeys((Step.FREE, Step.SPARE, Step.SHARE), "s"),
    **dict.fromkeys((Step.JUMP, Step.COPY), "r"),
    **dict.fromkeys((Step.DEVICE, Step.PARTITION), "#"),
    Step.VIEW: "ssr#r",
    Step.WRAP: "sr####r",
    Step.EXPECT: "s##r",
    Step.LAUNCH: "kr",
    Step.READ: "wr#",
    Step.TABLE: "##r",
}


def typed_operands(step: Step, words: Sequence[int]) -> list[tuple[str, int]]:
    """Each with its letter. The words that only delimit a call's operands are left out."""
    if step in (Step.HOST, Step.ENQUEUE):
        ports = enumerate(zip(words[2::2], words[3::2], strict=True))
        letters = {Cell.SLOT: "ss", Cell.NOWHERE: "##"}
        found = ((letters.get(Cell(cell), "rw")[k >= words[1]], n) for k, (cell, n) in ports)
        return [("c", words[0]), *found]
    if step in (Step.NATIVE, Step.DISPATCH):
        typed, at = [("f", words[0])], 1
        while at < len(words):
            is_slot = words[at] in (Argument.TENSOR, Argument.SLOT_ADDRESS)
            letter = "s" if is_slot else "rw"[words[at] == Argument.REGISTER_ADDRESS]
            typed += ((letter, n) for n in words[at + 2 : at + 2 + words[at + 1]])
            at += 2 + words[at + 1]
        return typed
    form = _OPERANDS[step]
    return [(form[min(k, len(form) - 1)], n) for k, n in enumerate(words)]
