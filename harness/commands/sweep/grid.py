"""From `key=a,b` on the command line to the points of a grid, and the names of their folders."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from harness.errors import PipelineError, ProblemList, refusal

MAX_POINTS = 1000

_SEARCH = "for a search, use Hydra's sweepers with `harness.Trainer`"
_HYDRAS = re.compile(r"(range|choice|interval|glob|sort|shuffle|tag)\(.*\)")
_PIECE = re.compile(
    r"""
      \\,                                                      # an escaped comma
    | (?: ^ | (?<=[,\[{:]) ) \s* (?: "(?:[^"\\]|\\.)*" | '[^']*' )  # quoted text, but no apostrophe within a word
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_LONGEST_NAME = 150


@dataclass(frozen=True)
class Point:
    """One combination of values."""

    values: dict[str, str]
    """The value of each swept key, as it was typed."""
    overrides: list[str]
    """All that `harness run` would be given for it."""

    @property
    def name(self) -> str:
        """The name of its folder. It follows from the values alone, so an extended or reordered grid finds its runs."""
        text = ",".join(f"{key}={value}" for key, value in sorted(self.values.items()))
        plain = re.sub(r"[^\w.,=+-]+", "_", text, flags=re.ASCII)
        if plain == text and len(text) <= _LONGEST_NAME:
            return text
        digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
        return f"{plain[:_LONGEST_NAME]}-{digest[:8]}"


def points(arguments: Sequence[str]) -> list[Point]:
    """Every combination, with the last key changing fastest. An argument with one value holds for all."""
    problems = ProblemList()
    choices = [problems.attempt(_choices, argument, arguments) or [] for argument in arguments]
    problems.raise_any()
    swept = [number for number, each in enumerate(choices) if len(each) > 1]
    if not swept:
        raise PipelineError("no key has several values; give some, like model.lr=1e-3,1e-4, or use `harness run`")
    if (count := math.prod(map(len, choices))) > MAX_POINTS:
        raise PipelineError(f"the grid has {count:,} points, and at most {MAX_POINTS:,} are run in turn; {_SEARCH}")
    return [
        Point({_key(overrides[number]): overrides[number].partition("=")[2] for number in swept}, list(overrides))
        for overrides in product(*choices)
    ]


def _key(argument: str) -> str:
    return argument.partition("=")[0].strip().lstrip("+~")


def _choices(argument: str, arguments: Sequence[str]) -> list[str]:
    """The overrides that `argument` stands for."""
    key, equals, text = argument.partition("=")
    where = f"override {argument[:60]}"
    if not equals or key.startswith("~"):
        return [argument]
    if _HYDRAS.fullmatch(text):
        raise refusal(f"list the values, like {key}=1,2,3; {_SEARCH}", where)
    values = _split(text)
    if len(values) == 1:
        return [f"{key}={values[0]}"]
    values = [value.strip() for value in values]
    if _key(key) == "output_dir":
        raise refusal("takes one value, since each point gets a folder of its own below it", where)
    if not all(values):
        raise refusal('has an empty value; write the values without spaces between them, and empty text as ""', where)
    if len(set(values)) < len(values):
        raise refusal("has a value twice; to repeat a run, sweep over `seed` too", where)
    if sum(_key(other) == _key(key) for other in arguments) > 1:
        raise refusal("is given more than once; put all its values in one list", where)
    return [f"{key}={value}" for value in values]


def _split(text: str) -> list[str]:
    """Split `text` at each comma that is not escaped, in quotes, in brackets or in a reference."""
    values, depth = [""], 0
    for piece in _PIECE.findall(text):
        if piece == "," and not depth:
            values.append("")
            continue
        if piece in ("[", "{"):
            depth += 1
        elif piece in ("]", "}") and depth:
            depth -= 1
        values[-1] += "," if piece == "\\," and not depth else piece
    return values
