"""Text with `${...}` in it: parsed by OmegaConf's grammar into references and resolver calls, and written back."""

import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any

from omegaconf import grammar_parser
from omegaconf.errors import GrammarParseError
from omegaconf.grammar_visitor import GrammarVisitor

from harness.errors import PipelineError
from harness.pipeline.document.nodes import Variable

_OPENING = re.compile(r"(?<!\\)(\\*)\$\{")
_ENV_WITH_DEFAULT = re.compile(r"(?<!\\)((?:\\\\)*\$\{\s*oc\.env\s*:[^,{}]*,)((?:[^{}]|\$\{[^{}]*\})*)\}")
_MARK = uuid.uuid4().hex
_QUOTED = f"{_MARK}_q_"


@dataclass(frozen=True)
class Text:
    """Plain text and interpolations in a row. A lone interpolation keeps its value's type, unless it is `quoted`."""

    parts: "tuple[str | Reference | ResolverCall, ...]"
    quoted: bool = False


@dataclass(frozen=True)
class Reference:
    """`${model.lr}`."""

    key: Text


@dataclass(frozen=True)
class ResolverCall:
    """`${mul:${size},3}`. An argument is a `Text`, a number, a truth value, `None`, or a list or a dict of these."""

    name: Text
    arguments: list[Any]


@lru_cache(maxsize=1024)
def parse(text: str) -> Text:
    try:
        visitor = _Visitor()
        return visitor.text(visitor.visit(grammar_parser.parse(_with_quoted_defaults(text))))
    except GrammarParseError as error:
        literally = "or write \\${ for the characters themselves"
        if text.count("${") > text.count("}"):
            raise PipelineError(f"a ${{ is never closed; add the }}, {literally}") from None
        if re.search(r"\$\{\s*\}", text):
            raise PipelineError(f"${{...}} must hold a key; name one, like ${{model.lr}}, {literally}") from None
        reason = str(error).partition(" expecting")[0][:100]
        raise PipelineError(
            f"OmegaConf cannot parse this ({reason}); put quotes around arguments, {literally}"
        ) from None


class _Visitor(GrammarVisitor):
    """Lets OmegaConf do all the unescaping and splitting, but puts a marker where it would look a value up."""

    def __init__(self) -> None:
        super().__init__(self._reference, self._call, memo=None)
        self._found: list[Reference | ResolverCall] = []

    def visitQuotedValue(self, ctx: Any) -> str:
        return super().visitQuotedValue(ctx) + _QUOTED

    def text(self, marked: str) -> Text:
        runs = re.split(rf"{_MARK}_(\d+)_", marked.removesuffix(_QUOTED))
        parts = [self._found[int(run)] if number % 2 else run for number, run in enumerate(runs)]
        return Text(tuple(filter(None, parts)), quoted=marked.endswith(_QUOTED))

    def _reference(self, key: Any, memo: object) -> Any:
        return self._marker(Reference(self.text(getattr(key, "raw", key))))  # a string before OmegaConf 2.4

    def _call(self, name: str, args: tuple[Any, ...], args_str: object) -> str:
        return self._marker(ResolverCall(self.text(name), self._argument(list(args))))

    def _argument(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._argument(item) for item in value]
        if isinstance(value, dict):
            return {key: self._argument(item) for key, item in value.items()}
        return self.text(value) if isinstance(value, str) else value

    def _marker(self, found: Reference | ResolverCall) -> str:
        self._found.append(found)
        return f"{_MARK}_{len(self._found) - 1}_"


def _with_quoted_defaults(text: str) -> str:
    """The default of `oc.env` is text as typed. Unquoted, OmegaConf would make 1.1 of `1.10` and refuse `a=b`."""

    def quote(match: re.Match[str]) -> str:
        default = match[2].strip()
        if default.startswith(("'", '"')) or default == "null" or re.fullmatch(r"\$\{[^{}]*\}", default):
            return f"{match[1]}{_with_quoted_defaults(default)}}}"
        runs = re.split(r"(\$\{[^{}]*\})", default)
        inside = "".join(_with_quoted_defaults(run) if n % 2 else _escape_quotes(run) for n, run in enumerate(runs))
        return f"{match[1]}{_close_quotes(inside)}}}"

    return _ENV_WITH_DEFAULT.sub(quote, text)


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
    """These must be doubled before `${` or a quote, which they would otherwise escape."""
    return text[len(text.rstrip("\\")) :]
