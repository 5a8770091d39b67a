"""Mistakes in a pipeline or its inputs, where they were made, and failures that need no stack."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from typing import ParamSpec, TypeVar

MAX_PROBLEMS = 50

P = ParamSpec("P")
T = TypeVar("T")

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""Control characters but for tabs and newlines, marks that reorder text, and the undecodable bytes of file names."""


def printable(text: str) -> str:
    """`text` with whatever a terminal would act on written as an escape, such as `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """`printable` with newlines escaped too, for a name or a path that must not pass for several lines."""
    return printable(text).replace("\n", "\\n")


@dataclass(frozen=True)
class Problem:
    """One mistake. A `PipelineError` holds all that were found together."""

    message: str
    """The cause and the remedy."""
    key: str | None = None
    """The dotted key at fault, such as `plugins.mesh.sp`."""
    where: str | None = None
    """`file:line`, or the command-line override."""

    def __str__(self) -> str:
        parts = (one_line(self.where or ""), one_line(str(self.key or "")), printable(self.message))
        return ": ".join(filter(None, parts))


class PipelineError(ValueError):
    """A mistake of the user's: shown without a traceback, with exit status 2.

    The message names the cause and the remedy. With `key`, a dotted key within the stage such as `model.lr`, the
    report points to the file and line that set it.
    """

    def __init__(self, message: str | Iterable[Problem], key: str | None = None) -> None:
        self.problems = (Problem(message, key),) if isinstance(message, str) else tuple(message)
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class RunError(RuntimeError):
    """A failure whose message says it all, so that no stack is shown."""


def refusal(message: str, where: str) -> PipelineError:
    """A mistake that has a place, but no key."""
    return PipelineError([Problem(message, where=where)])


class ProblemList:
    """Collects problems, so that the user learns of all of them at once."""

    def __init__(self) -> None:
        self.problems: dict[Problem, None] = {}

    def add(self, problem: Problem) -> None:
        self.extend([problem])

    def extend(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            if len(self.problems) == MAX_PROBLEMS and problem not in self.problems:
                raise PipelineError([*self.problems, Problem("there are more problems; fix these first")])
            self.problems[problem] = None

    def attempt(self, check: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """What `check` returns, or `None` after noting its problems."""
        try:
            return check(*args, **kwargs)
        except PipelineError as error:
            self.extend(error.problems)
            return None

    def raise_any(self) -> None:
        if self.problems:
            raise PipelineError(self.problems)


@dataclass(frozen=True)
class UnknownKey(Problem):
    """A key that its section does not take, and that may belong to another."""

    name: str = ""


def near_match(word: str, choices: Iterable[str], cutoff: float = 0.65) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in islice(choices, 5000)}
    matches = get_close_matches(word[:200].lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def near_match_hint(word: str, choices: Iterable[str]) -> str:
    match = near_match(word, choices)
    return f" (did you mean {match!r}?)" if match else ""


def first_few(items: Sequence[str], most: int) -> str:
    """Up to `most` of `items` and how many more there are, for a message."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def suggest(word: str, choices: Iterable[str]) -> str:
    """The remedy for a `word` that is none of `choices`."""
    choices = list(choices)
    if match := near_match(word, choices):
        return f"did you mean `{match}`?"
    if not choices:
        return "remove it"
    return f"use one of: {', '.join(choices[:20])}{', ...' if len(choices) > 20 else ''}"
