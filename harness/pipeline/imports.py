"""Import paths to the objects that they name, and back."""

import pkgutil
import re
import traceback
import warnings
from collections.abc import Iterable, Iterator
from importlib import import_module, metadata
from types import BuiltinFunctionType, ModuleType
from typing import Any

from harness.errors import PipelineError, near_match

DISTRIBUTION = "lightning-harness"


def import_object(path: str, bases: Iterable[type] = ()) -> Any:
    """What `package.module.Name` names. As in LightningCLI, a subclass of `bases` may go by its name alone."""
    first, *rest = parts = path.replace(":", ".").split(".")
    if not all(part.isidentifier() for part in parts):
        raise PipelineError(f"{path!r} is not an import path; write it like `my_module.Net`")
    if not rest:
        return _subclass_named(first, bases)
    found = _import(first, path)
    if found is None:
        remedy = f"install it, or put {first}.py in the pipeline's folder"
        raise PipelineError(f"cannot import {path}: there is no module {first!r}; {remedy}")
    for depth, name in enumerate(rest, 1):
        parent = ".".join(parts[:depth])
        submodule = _import(f"{parent}.{name}", path) if hasattr(found, "__path__") and depth < len(rest) else None
        found = submodule or _attribute(found, parent, name, path)
    return found


def import_path(value: Any) -> str:
    owner = getattr(value, "__self__", None)
    if isinstance(owner, type):  # an inherited class method's own name is that of the parent
        return f"{import_path(owner)}.{value.__name__}"
    if isinstance(value, BuiltinFunctionType):
        return f"{value.__module__}.{value.__name__}"
    named = value if hasattr(value, "__qualname__") else type(value)
    module = "__main__" if named.__module__ == "__mp_main__" else named.__module__  # its name in a spawned process
    return f"{module}.{named.__qualname__}"


def is_same_object(first: str, second: str) -> bool:
    """Whether two texts are import paths of one class. Only namesakes with a capital letter are imported."""
    if first.rpartition(".")[2] != second.rpartition(".")[2] or not first.rpartition(".")[2][:1].isupper():
        return False
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return import_object(first) is import_object(second)
    except PipelineError:
        return False


def _import(module: str, path: str) -> ModuleType | None:
    try:
        return import_module(module)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            return None
        raise _failure(error, path) from error


def _attribute(owner: object, parent: str, name: str, path: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        submodules = [module.name for module in pkgutil.iter_modules(getattr(owner, "__path__", []))]
        match = near_match(name, [*submodules, *(known for known in dir(owner) if not known.startswith("_"))])
        remedy = f"did you mean `{parent}.{match}`?" if match else "check the import path"
        origin = f" ({file})" if not match and (file := getattr(owner, "__file__", None)) else ""
        raise PipelineError(f"{parent}{origin} has no {name!r}; {remedy}") from None
    except Exception as error:  # packages that export lazily import here
        raise _failure(error, path) from error


def _failure(error: BaseException, path: str) -> PipelineError:
    if isinstance(error, ModuleNotFoundError) and error.name:
        package = error.name.partition(".")[0]
        extra = _extra_with(package) if path.startswith("harness_plugins.") else None
        remedy = f"run `pip install '{DISTRIBUTION}[{extra}]'`" if extra else "install it"
        return PipelineError(f"{path} needs the module {error.name!r}, which is not installed; {remedy}")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames and not isinstance(error, SyntaxError) else ""
    remedy = 'put its script part under `if __name__ == "__main__":`' if isinstance(error, SystemExit) else "fix it"
    return PipelineError(f"importing {path} raised {type(error).__name__}: {error}{place}; {remedy}")


def _extra_with(module: str) -> str | None:
    """The extra of this distribution that installs `module`."""
    try:
        requirements = metadata.requires(DISTRIBUTION) or []
    except metadata.PackageNotFoundError:
        return None
    matches = (re.match(r"([\w.-]+).*extra == ['\"](.+?)['\"]", requirement) for requirement in requirements)
    extras = {match[1].lower().replace("-", "_"): match[2] for match in matches if match and match[2] != "dev"}
    # A module need not be named like its distribution (PIL), but with one extra there is no doubt.
    only = set(extras.values())
    return extras.get(module.lower()) or (only.pop() if len(only) == 1 else None)


def _subclass_named(name: str, bases: Iterable[type]) -> type:
    known = {cls for base in bases if base is not object for cls in _family(base)}
    found = [cls for cls in known if cls.__name__ == name]
    # LightningCLI's `ReduceLROnPlateau` stands in for its parent of the same name.
    found = [cls for cls in found if not any(other is not cls and cls in other.__mro__ for other in found)]
    if len(found) == 1:
        return found[0]
    if found:
        raise PipelineError(f"{name!r} is ambiguous; write one of: {', '.join(sorted(map(import_path, found)))}")
    match = near_match(name, (cls.__name__ for cls in known))
    remedy = f"did you mean `{match}`?" if match else f"give its module too, like `my_module.{name}`"
    raise PipelineError(f"unknown class {name!r}; {remedy}")


def _family(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield from _family(subclass)
