"""The versions of torch and Python that the tests have run on."""

import torch

OLDEST_TORCH, NEWEST_TORCH = (2, 8), (2, 16)
OLDEST_PYTHON, NEWEST_PYTHON = (3, 11), (3, 13)


def torch_version() -> tuple[int, int]:
    """Major and minor, so that nightly and vendor builds such as `2.8.0a0+nv25.06` count as their release."""
    major, minor, *_ = torch.__version__.split(".")
    return int(major), int(minor)


def dotted(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))


def untested_torch() -> str | None:
    """One line of warning if torch is newer than any that was tested."""
    if torch_version() <= NEWEST_TORCH:
        return None
    return (
        f"torch {torch.__version__} is newer than the newest tested version, {dotted(NEWEST_TORCH)}; "
        "`harness verify` checks your layout on it."
    )
