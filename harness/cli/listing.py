"""What `harness plugins` prints."""

import inspect
import re
import textwrap

from harness import discovery
from harness.errors import PipelineError


def everything() -> str:
    blocks = []
    for name in discovery.installed():
        try:
            cls = discovery.find_plugin(name)
            details = [(inspect.getdoc(cls) or "").partition("\n")[0], *_hooks(cls), _settings_line(cls)]
        except PipelineError as error:
            details = [f"not usable: {error}"]
        blocks.append("\n  ".join(filter(None, [_title(name), *details])))
    return "\n\n".join([*blocks, "`harness plugins NAME` explains a plugin's settings."])


def one(name: str) -> str:
    cls = discovery.find_plugin(name)
    settings = [f"  {_formatted(parameter)}" for parameter in inspect.signature(cls).parameters.values()]
    lines = [*_hooks(cls), "settings:" if settings else "settings: none", *settings]
    return "\n\n".join(filter(None, [_title(name), inspect.getdoc(cls), "\n".join(lines)]))


def _title(name: str) -> str:
    packages = [
        f"{entry.dist.name} {entry.dist.version}" for entry in discovery.installed().get(name, []) if entry.dist
    ]
    return f"{name} ({', '.join(packages)})" if packages else name


def _hooks(cls: type) -> list[str]:
    return textwrap.wrap(f"hooks: {', '.join(discovery.hooks_of(cls))}", 110, subsequent_indent="  ")


def _settings_line(cls: type) -> str:
    return f"settings: {', '.join(inspect.signature(cls).parameters) or 'none'}"


def _formatted(parameter: inspect.Parameter) -> str:
    text = re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Z])", "", str(parameter))  # no module paths
    return re.sub(r"Annotated\[(\w+), (?:[^\[\]]|\[[^\]]*\])*\]", r"\1", text)
