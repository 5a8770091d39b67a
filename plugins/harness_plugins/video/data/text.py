"""Text files as editors and spreadsheets save them: captions, tables and prompts."""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path

from bs4 import UnicodeDammit

import harness
from harness_plugins.video.data.names import first_few, printable

Location = int | str
"""Where in a file something is: a line number or, where the parser gives none, words such as `record 3`."""

OFFICE_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
"""The first bytes of xlsx and docx files, and of the older xls and doc."""
END_PADDING = "\x1a\0"
"""DOS tools end a file with Ctrl-Z, and tools that preallocate it leave NULs."""
EMPTY_FILES = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
"""What editors save for no text at all. `UnicodeDammit` takes none of them."""
WESTERN = "Windows-1252"
EXAMPLE_ENCODINGS = "cp1250, cp1251, gbk, cp932 or mac_roman"
NON_ASCII_WORD = re.compile(r"[A-Za-z]{0,20}[^\x00-\x7f](?:[A-Za-z]|[^\x00-\x7f\xa0]){0,20}")


def mistake(path: Path | str, line: Location | None, message: str, key: str = "root") -> harness.PipelineError:
    """The error for a fault in one of the user's files, which is blamed on the setting `data.<key>`."""
    where = f"{path}:{line}" if line else str(path)
    return harness.PipelineError(printable(f"{where}: {message}"), key=f"data.{key}")


def checked_encoding(name: str | None) -> str | None:
    """The setting `data.encoding`. A name that Python does not know is refused before any file is read."""
    if not name:
        return None
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        message = f"{name!r} is not a text encoding; use a name such as {EXAMPLE_ENCODINGS}"
        raise harness.PipelineError(message, key="data.encoding") from None
    return name


class TextReader:
    """Turns files into text, for the scan of a video folder and for `PromptData`.

    `UnicodeDammit` follows a byte order mark, then tries UTF-8, and then `encoding`. Without that setting, such a file
    is taken for Western text, and the caller should show `warnings()`.
    """

    def __init__(self, encoding: str | None = None) -> None:
        self.encoding = encoding
        self.files: set[str] = set()
        """All that have been read."""
        self._guesses: dict[Path, str] = {}

    def read(self, path: Path) -> str:
        """The text of `path`, with `\\n` for line ends."""
        self.files.add(str(path))
        try:
            data = path.read_bytes()
        except OSError as error:
            raise mistake(path, None, f"cannot be read ({error.strerror}); check its path and permissions") from None
        if data.startswith(OFFICE_SIGNATURES):
            raise mistake(path, None, "is a workbook or a document, not text; save it as 'CSV UTF-8' or as plain text")
        text = "" if data in EMPTY_FILES else self._decode(path, data)
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        # Files that were joined have byte order marks in the middle too.
        text = text.replace("\ufeff", "").rstrip(END_PADDING)
        if "\0" in text:
            line = text.count("\n", 0, text.index("\0")) + 1
            remedy = "remove it or, if this is UTF-16 without a byte order mark, save it as UTF-8"
            raise mistake(path, line, f"has a NUL character, so it is not plain text; {remedy}")
        return text

    def warnings(self) -> Sequence[str]:
        """A warning about the files read so far whose code page was guessed, or none if there are no such files."""
        if not self._guesses:
            return []
        files = first_few(list(self._guesses.values()))
        remedy = f"If that is wrong, set `data.encoding` to their code page, such as {EXAMPLE_ENCODINGS}"
        return [printable(f"Not UTF-8, so the code page was guessed: {files}. {remedy}")]

    def _decode(self, path: Path, data: bytes) -> str:
        code_page = self.encoding or WESTERN
        decoded = UnicodeDammit(data, user_encodings=["utf-8", code_page])
        text, used = decoded.unicode_markup or "", codecs.lookup(decoded.original_encoding or "utf-8").name
        is_unicode = used.startswith("utf-")
        if decoded.contains_replacement_characters or not (is_unicode or used == codecs.lookup(code_page).name):
            remedy = f"save it as UTF-8, or set `data.encoding` to its code page, such as {EXAMPLE_ENCODINGS}"
            raise mistake(path, None, f"is neither UTF-8 nor {code_page}; {remedy}", "encoding")
        word = NON_ASCII_WORD.search(text)
        if word and not is_unicode and not self.encoding:
            self._guesses[path] = f"{path} ({word[0]!r} in {WESTERN})"
        return text
