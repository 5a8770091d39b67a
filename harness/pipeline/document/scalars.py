"""What a piece of text means as a null, a truth value or a number."""

import math
import re
from decimal import Decimal
from enum import Enum
from numbers import Integral

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_OTHER_BASE = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]{{1,9}})?")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")
_LONGEST_NUMBER = 200

NULLS = ("", "~", "null", "Null", "NULL")


class Plain(str):
    """Text that was typed without quotes, so that its type is still open."""

    __slots__ = ()


def as_typed(value: object) -> object:
    """A Python number or truth value as it would be typed in a file; anything else as it is."""
    if isinstance(value, bool):
        return Plain(str(value).lower())
    if isinstance(value, Integral) and not isinstance(value, Enum):
        return Plain(int(value))
    if isinstance(value, float):
        return Plain(repr(float(value)).replace("inf", ".inf").replace("nan", ".nan"))
    return value


def is_url(path: object) -> bool:
    """Whether a path is a URL, even after `Path` has dropped one of the two slashes."""
    return bool(re.match(r"[A-Za-z][\w+.:-]+:/", str(path)))


def as_bool(text: str) -> bool | None:
    if text.lower() in ("true", "yes", "on", "1"):
        return True
    return False if text.lower() in ("false", "no", "off", "0") else None


def as_number(text: str) -> int | float | None:
    """The number by the core schema of YAML 1.2, with `_` allowed between digits."""
    if len(text) > _LONGEST_NUMBER:
        return None
    if _INTEGER.fullmatch(text):
        return int(text)
    if _OTHER_BASE.fullmatch(text):
        return int(text, 0)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return float(text) if _FLOAT.fullmatch(text) else None


def as_float(text: str) -> float | None:
    number = as_number(text.replace("inf", ".inf") if text in ("inf", "+inf", "-inf") else text)
    return None if number is None else float(number)


def as_int(text: str) -> int | None:
    number = as_number(text)
    if not isinstance(number, float):
        return number
    if not math.isfinite(number):
        return None
    exact = Decimal(text)
    return int(exact) if exact == exact.to_integral_value() else None


def is_count(text: str) -> bool:
    """Whether `text` is a whole number even where a fraction would do: `1` and `1e4` are, and `1.0` is not."""
    return isinstance(as_number(text), int) or ("e" in text.lower() and (as_int(text) or 0) > 1)


def guess(value: object) -> object:
    """What YAML 1.2 makes of a value whose type nothing states."""
    if not isinstance(value, Plain):
        return value
    if value in NULLS:
        return None
    if value in ("true", "True", "TRUE", "false", "False", "FALSE"):
        return as_bool(value)
    number = as_number(value)
    return str(value) if number is None else number
