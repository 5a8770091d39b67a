"""Standard streams whose reader may go away: the end of a pipe, or a terminal that is closed."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

_READER_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET)


class _Lasting:
    """Stands in for a stream, and drops the output once nobody reads it.

    Ctrl-C also ends the `tee` behind a job. An exception from the next `print` would cost the checkpoint.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with self._dropping():
            return self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream"), name)

    @contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _READER_GONE:
                raise
            # Others hold the stream too, and the interpreter flushes it as it exits.
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())


def outlast_readers() -> None:
    """Have stdout and stderr drop their output once nobody reads it, for the rest of this process's life."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and not isinstance(stream, _Lasting):
            setattr(sys, name, _Lasting(stream))


@contextmanager
def outlasting_readers() -> Iterator[None]:
    """As `outlast_readers`, but only for a while, since the process may be the user's."""
    before = {"stdout": sys.stdout, "stderr": sys.stderr}
    outlast_readers()
    ours = {name: getattr(sys, name) for name in before}
    try:
        yield
    finally:
        for name, stream in ours.items():
            if stream is not None:
                stream.flush()
            if getattr(sys, name) is stream:  # or the user has put another in its place meanwhile
                setattr(sys, name, before[name])


def open_missing() -> None:
    """Open the streams that this process was started without, or a run's files would get their numbers."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
            setattr(sys, name, open(number, "w" if number else "r", closefd=False))  # noqa: SIM115
