"""The versions of the packages that a run depends on."""

import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata

from harness import discovery
from harness.pipeline import Pipeline
from harness.pipeline.arguments.target import class_of
from harness.pipeline.imports import DISTRIBUTION

_PACKAGES = (DISTRIBUTION, "torch", "lightning", "torchmetrics", "numpy")
_TOOLING = ("dev", "docs", "test", "tests")


def versions(pipeline: Pipeline) -> dict[str, str]:
    """The versions of Python, the core's main dependencies, the listed plugins' packages, and what those require."""
    listed = [plugin for stage in pipeline.stages for plugin in stage.plugins.values()]
    roots = {class_of(each).__module__.partition(".")[0] for each in listed}
    entries = (entry for entries in discovery.installed().values() for entry in entries)
    packages = {entry.dist for entry in entries if entry.dist and entry.module.partition(".")[0] in roots}
    names = {name for package in packages for name in (package.name, *_requirements(package))}
    found = {"python": platform.python_version()}
    for name in (*_PACKAGES, *sorted(names)):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _requirements(package: metadata.Distribution) -> Iterator[str]:
    """The names of the packages that `package` requires.

    Those of an extra count only once the pipeline has imported them, so that nodes may differ in what it does not use.
    """
    for requirement in package.requires or ():
        name = re.split(r"[^\w.-]", requirement, maxsplit=1)[0]
        extra = re.search(r"extra == .(\w+)", requirement)
        if not extra or (extra[1] not in _TOOLING and name.replace("-", "_") in sys.modules):
            yield name
