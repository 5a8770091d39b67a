"""`torch.compile` from the inside: keeping it out of our code, and telling when it works and when it gives up."""

import logging
import re
import traceback
from collections.abc import Callable
from types import FrameType

COMPILERS = {
    "torch._dynamo.convert_frame": ("_compile",),
    "torch._dynamo.backends.common": ("_wrapped_bw_compiler",),
    "torch._inductor.runtime.triton_heuristics": ("precompile", "autotune_to_one_config", "coordinate_descent_tuning"),
}
"""By module, the functions that compile: a forward pass, a backward pass at its first use, and a Triton kernel."""

_GENERATED = re.compile(r"/c[a-z2-7]{51}\.py$")


def is_compiling(innermost: FrameType) -> bool:
    """Whether the thread of this frame is compiling.

    torch has callbacks for that too, but `torch.compiler.reset` removes them, and they leave out autotuning.
    """
    frames = (frame for frame, _ in traceback.walk_stack(innermost))
    return any(each.f_code.co_name in COMPILERS.get(each.f_globals.get("__name__", ""), ()) for each in frames)


def never_trace(package: str) -> None:
    """Have a call into `package`, or into a module, break the graph and run eagerly.

    Unlike `torch.compiler.disable`, this adds no frame and no cost to the calls of a run that compiles nothing.
    """
    from torch._dynamo import trace_rules

    trace_rules.add(package)


def is_generated(file: str) -> bool:
    """Whether inductor wrote `file`, which it names by a hash of the content."""
    return _GENERATED.search(file) is not None


def on_recompile_limit(tell: Callable[[str, str], None]) -> None:
    """Call `tell(function, reason)` whenever dynamo gives up on a function. A log record is its only sign of that."""

    def notice(record: logging.LogRecord) -> bool:
        if str(record.msg).startswith("torch._dynamo hit config."):
            fields = dict(re.findall(r"^ +(function|last reason): (.*)", record.getMessage(), re.MULTILINE))
            tell(fields.get("function", "a function"), fields.get("last reason", "unknown"))
        return True

    logging.getLogger("torch._dynamo.convert_frame").addFilter(notice)
