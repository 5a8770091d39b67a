"""Text with `${...}` in it: parsed by OmegaConf's grammar into references and resolver calls."""

import re
import uuid
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from omegaconf import grammar_parser
from omegaconf.errors import GrammarParseError
from omegaconf.grammar_visitor import GrammarVisitor

from harness.errors import PipelineError
from harness.pipeline.document.quoting import decoded_key, made_parsable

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
        return visitor.text(visitor.visit(grammar_parser.parse(made_parsable(text))))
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
        typed = getattr(key, "raw", key)  # the key is a string before OmegaConf 2.4
        return self._marker(Reference(self.text(decoded_key(typed))))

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
