"""The errors that braze raises."""

from __future__ import annotations

from typing import Any


class BrazeError(Exception):
    """The base of braze's own errors. Errors that eager would raise keep eager's types."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Without calling `__init__`, which may take other arguments than the message."""
        return Exception.__new__, (type(self), *self.args), self.__dict__


class OptionError(BrazeError, ValueError):
    """An option or mode that does not exist, or a value of the wrong type."""


class InputError(BrazeError, ValueError):
    """An input or a weight that a package was not made for, or a repro that is not one."""


class MissingTool(BrazeError):
    """A compiler or driver that this graph needs is not installed."""


class FakeMismatch(BrazeError, RuntimeError):
    """An op returned something other than what its fake implementation described."""

    def __init__(self, op: str, got: object, promised: object) -> None:
        super().__init__(
            f"{op} returned {got}, but was traced to return {promised}. "
            "If it is a custom op, make its fake implementation agree with the real one."
        )


class Unstorable(BrazeError):
    """A compiled graph holds something that a file cannot."""

    def __init__(self, problem: str, where: str = "") -> None:
        super().__init__(f"{where}\nThis cannot be stored: {problem}.".lstrip())
        self.problem, self.where = problem, where


class Unreadable(BrazeError):
    """What was stored is damaged, or needs something that this process lacks."""


class InternalError(BrazeError):
    """A fault in braze itself."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}\nThis is a bug in braze, not in your program.")
        self.problem = problem
