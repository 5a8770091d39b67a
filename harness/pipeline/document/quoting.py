"""Quotes and escapes in OmegaConf's grammar: writing text that parses back, and accepting text that lacks them."""

import re
import uuid
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from omegaconf import OmegaConf

from harness.pipeline.document.nodes import Variable

_OPENING = re.compile(r"(?<!\\)(\\*)\$\{")
"""`${` with the backslashes before it. An odd number of them makes it plain text."""
_UP_TO_DEFAULT = re.compile(r"\$\{\s*oc\.env\s*:[^,{}]*,")
_WELL_QUOTED = re.compile(r"""\s*('(\\.|[^'\\])*'|"(\\.|[^"\\])*")\s*\}""")
_PLAIN_KEY = re.compile(r"\$\{([^:{}\\]*)\}")
_ENCODED = f"{uuid.uuid4().hex}x"


def made_parsable(text: str) -> str:
    """`text`, with two things that we accept rewritten into what OmegaConf does.

    The default of `oc.env` is text as typed, so it gets quotes: without them, OmegaConf would make 1.1 of `1.10` and
    refuse `a=b`. A key with a space, a quote or a parenthesis cannot be quoted, so it is encoded; see `decoded_key`.
    """
    result, position = "", 0
    while opening := _OPENING.search(text, position):
        start = opening.end() - len("${")
        key, call = _PLAIN_KEY.match(text, start), _UP_TO_DEFAULT.match(text, start)
        is_escaped = len(opening[1]) % 2 == 1
        if not is_escaped and key and re.search(r"""[\s()'"]""", key[1].strip()):
            result += f"{text[position:start]}${{{_ENCODED}{key[1].encode().hex()}}}"
            position = key.end()
        elif not is_escaped and call and not _WELL_QUOTED.match(text, call.end()):
            end = _closing(text, call.end())
            result += text[position : call.end()] + _as_argument(text[call.end() : end].strip())
            position = end
        else:
            result += text[position : opening.end()]
            position = opening.end()
    return result + text[position:]


def decoded_key(key: str) -> str:
    return bytes.fromhex(key.removeprefix(_ENCODED)).decode() if key.startswith(_ENCODED) else key


def _as_argument(default: str) -> str:
    if default == "null" or list(_runs(default)) == [(default, True)]:  # these keep their type
        return made_parsable(default)
    if len(default) > 1 and default[0] == default[-1] and default[0] in "'\"":
        default = default[1:-1]
    runs = (made_parsable(run) if is_reference else _escape_quotes(run) for run, is_reference in _runs(default))
    return _close_quotes("".join(runs))


def _runs(text: str) -> Iterator[tuple[str, bool]]:
    """The outermost `${...}` of `text` and the plain text between them, each with whether it is one."""
    position = 0
    for opening in _OPENING.finditer(text):
        start = opening.end() - len("${")
        if start >= position and len(opening[1]) % 2 == 0:
            if start > position:
                yield text[position:start], False
            position = _closing(text, opening.end()) + 1
            yield text[start:position], True
    if position < len(text):
        yield text[position:], False


def _closing(text: str, start: int) -> int:
    """Where the brace that is open at `start` is closed, or the end of `text`."""
    depth = 1
    for brace in re.compile(r"[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    return len(text)


def escaped(text: str) -> str:
    """Text that resolves to `text` again."""
    return _OPENING.sub(lambda match: match[1] * 2 + r"\${", text)


def template(pieces: Iterable[str | Variable]) -> str:
    """Text that resolves to `pieces` again."""
    written = ""
    for is_text, run in groupby(pieces, key=lambda piece: isinstance(piece, str)):
        text = "".join(piece if isinstance(piece, str) else piece.text for piece in run)
        written += escaped(text) if is_text else _trailing_backslashes(written) + text
    return written


def quoted(pieces: Iterable[str | Variable]) -> str:
    """A resolver's argument that resolves to the text of `pieces`."""
    return _close_quotes(template(_escape_quotes(piece) if isinstance(piece, str) else piece for piece in pieces))


def _escape_quotes(text: str) -> str:
    return re.sub(r"(\\*)'", r"\1\1\\'", text)


def _close_quotes(inside: str) -> str:
    return f"'{inside}{_trailing_backslashes(inside)}'"


def _trailing_backslashes(text: str) -> str:
    """The backslashes that end `text`. They must be doubled before `${` or a quote, which they would escape."""
    return text[len(text.rstrip("\\")) :]


def as_config(container: Any) -> Any:
    """A dict or a list of resolved values as OmegaConf's, which must not take what is left of `${` for a reference."""
    return OmegaConf.create(_escaped_within(container), flags={"allow_objects": True})


def _escaped_within(value: Any) -> Any:
    if type(value) is dict:
        return {key: _escaped_within(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [_escaped_within(item) for item in value]
    return escaped(value) if type(value) is str else value
