"""Calling plugins. pluggy makes the calls, and this module adds what pluggy leaves out.

pluggy calls the last plugin first, lets one answer shadow another, passes no keyword-only arguments, and does not say
which plugin raised. So each hook method is registered through a proxy, in an order that comes out as listed.
"""

import copy
import inspect
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import pluggy

from harness import hookspecs
from harness.discovery import hooks_of, marked_methods
from harness.errors import PipelineError, near_match_hint
from harness.layout import Layout, complete
from harness.pipeline import Stage, Target

Review = Callable[[str, Any], Any]
"""Given a plugin's name and its answer, returns what is to count as that answer, or raises."""

_ADD_HOOKS = hookspecs.harness_add_hooks.__name__
_REVIEW = "__review__"


@dataclass(frozen=True)
class _Call:
    """A hook call that is under way."""

    arguments: Mapping[str, Any]
    outer: "_Call | None"
    answers: dict[str, Any] = field(default_factory=dict)
    """For a hook that wants one answer: those that have been held back, by plugin."""
    accepted: list[Any] = field(default_factory=list)
    """The answers that have passed the review."""

    def reviewed(self, plugin: str, answer: Any) -> Any:
        review = self.arguments.get(_REVIEW)
        self.accepted.append(review(plugin, answer) if review else answer)
        return self.accepted[-1]

    def wrapped(self, plugin: str, result: Any, *, one_answer: bool) -> Any:
        """What a wrapper has returned, with those answers reviewed that are its own."""

        def checked(answer: Any) -> Any:
            passed_on = answer is None or any(answer is each for each in self.accepted)
            return answer if passed_on else self.reviewed(plugin, answer)

        if one_answer:
            return checked(result)
        if result is None and all(each is None for each in self.accepted):  # there was nothing to return
            return []
        if not isinstance(result, list):
            raise PipelineError("a wrapper must return the list of answers, as `return (yield)` does")
        return [checked(answer) for answer in result]


_current_call: ContextVar[_Call | None] = ContextVar("harness_hook_call", default=None)


def _call() -> _Call:
    call = _current_call.get()
    assert call is not None
    return call


@dataclass(frozen=True, eq=False)
class _Method:
    """One marked method of one plugin."""

    plugin: str
    label: str
    function: Callable[..., Any]
    hook: str
    options: Mapping[str, Any]

    @property
    def wraps(self) -> bool:
        return bool(self.options["wrapper"] or self.options["hookwrapper"])

    def proxy(self, *, one_answer: bool) -> Callable[[], Any]:
        """What pluggy calls in place of the method."""
        parameters = inspect.signature(self.function).parameters

        def invoke() -> Any:
            arguments = _call().arguments
            return self.function(**{name: arguments[name] for name in parameters if name in arguments})

        def wrap() -> Generator[None, Any, Any]:
            with _blaming(self.plugin, self.hook):
                result = yield from invoke()
                if self.options["hookwrapper"]:  # the old style returns nothing
                    return None
                return _call().wrapped(self.plugin, result, one_answer=one_answer)

        def answer() -> Any:
            call = _call()
            with _blaming(self.plugin, self.hook):
                result = invoke()
                if inspect.isgenerator(result):
                    result = self._blamed(result)
                result = call.reviewed(self.plugin, result)
            if one_answer and result is not None and not self.options["trylast"]:
                call.answers[self.plugin] = result  # so that the other plugins are asked too
                return None
            return result

        return wrap if self.wraps else answer

    def _blamed(self, generator: Iterator[Any]) -> Iterator[Any]:
        with _blaming(self.plugin, self.hook):
            yield from generator


class _Implementation:
    """An object with one hook method. pluggy registers objects, and ours must be ordered method by method."""

    def __init__(self, hook: str, function: Callable[[], Any], options: Mapping[str, Any]) -> None:
        setattr(self, hook, hookspecs.hookimpl(**{**options, "specname": hook})(function))


class Hooks:
    """A stage's plugins behind their hooks: `hooks.harness_callbacks()`. The core and `context.hook` call it."""

    def __init__(self, plugins: Mapping[str, object]) -> None:
        self._manager = pluggy.PluginManager("harness")
        self._manager.add_hookspecs(hookspecs)
        self._manager.add_hookcall_monitoring(
            before=lambda hook, implementations, arguments: _enter(arguments),
            after=lambda *_: _leave(),
        )
        self._registered: dict[_Method, _Implementation] = {}
        methods = [method for name, plugin in plugins.items() for method in _methods_of(name, plugin)]
        self._listed = list(plugins)
        # The plugins' own hooks must be declared before any implementation can be checked against them.
        self._register(_ADD_HOOKS, [method for method in methods if method.hook == _ADD_HOOKS])
        self.harness_add_hooks(manager=self._manager)
        for name, plugin in plugins.items():
            self._refuse_unmarked(name, plugin)
        for hook in dict.fromkeys(method.hook for method in methods if method.hook != _ADD_HOOKS):
            self._register(hook, [method for method in methods if method.hook == hook])

    def __getattr__(self, hook: str) -> Callable[..., Any]:
        if hook.startswith("_") or hook not in self._declared():
            raise AttributeError(f"no hook {hook!r} is declared; is the plugin that declares it on?")
        caller: Callable[..., Any] = getattr(self._manager.hook, hook)
        return caller

    def reviewed(self, hook: str, review: Review, **arguments: Any) -> Any:
        """Call `hook`, and pass each plugin's answer through `review` as soon as it is given."""
        return getattr(self, hook)(**arguments, **{_REVIEW: review})

    def implementers(self, hook: str) -> list[str]:
        """The plugins that answer `hook`, in call order. Those that only wrap it are not among them."""
        methods = [method for method in self._registered if method.hook == hook and not method.wraps]
        methods.sort(key=lambda each: (each.options["trylast"] - each.options["tryfirst"], self._place(each)))
        return list(dict.fromkeys(method.plugin for method in methods))

    def each(self, hook: str) -> dict[str, Callable[..., Any]]:
        """`hook` for one plugin at a time, where the arguments differ by plugin. Wrappers run around each call."""

        def alone(plugin: str) -> Callable[..., Any]:
            others = [each for method, each in self._registered.items() if method.plugin != plugin and not method.wraps]
            return self._manager.subset_hook_caller(hook, remove_plugins=others)

        return {plugin: alone(plugin) for plugin in self.implementers(hook)}

    def _place(self, method: _Method) -> int:
        return self._listed.index(method.plugin)

    def _declared(self) -> dict[str, Any]:
        return {name: caller.spec for name, caller in vars(self._manager.hook).items() if caller.spec is not None}

    def _register(self, hook: str, methods: list[_Method]) -> None:
        for method in methods:
            with _blaming(method.plugin):
                self._check(method)
        if (spec := self._declared().get(hook)) is None:  # all of them are optional
            return
        one_answer = spec.opts["firstresult"]
        if one_answer:  # the first of the `trylast`, so after all other answers and before the fallbacks
            self._manager.register(_Implementation(hook, _judge(hook), {"trylast": True}), f"harness: {hook}")
        # pluggy calls those marked `trylast` in the order of their registration, and all others in the reverse.
        last = [method for method in methods if method.options["trylast"]]
        for method in [*last, *(method for method in reversed(methods) if method not in last)]:
            self._registered[method] = _Implementation(hook, method.proxy(one_answer=one_answer), method.options)
            self._manager.register(self._registered[method], f"{method.plugin}: {method.label}")

    def _check(self, method: _Method) -> None:
        declared = self._declared()
        if method.hook not in declared:
            if method.options["optionalhook"]:
                return
            raise PipelineError(
                f"{method.label} is no hook{near_match_hint(method.hook, declared)}; if another plugin declares it, "
                f"list that one or mark the method `optionalhook=True`. The hooks are {', '.join(declared)}"
            )
        offered = [name for name in inspect.signature(declared[method.hook].function).parameters if name != "self"]
        for argument in inspect.signature(method.function).parameters:
            if argument not in offered:
                raise PipelineError(
                    f"{method.label} takes {argument!r}{near_match_hint(argument, offered)}; "
                    f"the hook offers {', '.join(offered) or 'no arguments'}"
                )
        if method.wraps and not inspect.isgeneratorfunction(method.function):
            raise PipelineError(f"{method.label} is marked as a wrapper, but has no `yield`; write `return (yield)`")

    def _refuse_unmarked(self, name: str, plugin: object) -> None:
        for hook in self._declared():
            method = getattr(type(plugin), hook, None)
            if (
                inspect.isfunction(method)
                and not hasattr(method, "harness_impl")
                and not hasattr(method, "harness_spec")
            ):
                message = f"{type(plugin).__name__}.{hook} would never be called; mark it with @harness.hookimpl"
                raise PipelineError(message, key=f"plugins.{name}")


def _methods_of(name: str, plugin: object) -> list[_Method]:
    cls = type(plugin)
    with _blaming(name):
        hooks_of(cls)
        return [
            _Method(name, f"{cls.__name__}.{attribute}", getattr(plugin, attribute), hook, options)
            for attribute, hook, options in marked_methods(cls)
        ]


def _enter(arguments: Mapping[str, Any]) -> None:
    _current_call.set(_Call(arguments, outer=_current_call.get()))


def _leave() -> None:
    _current_call.set(_call().outer)


def _judge(hook: str) -> Callable[[], Any]:
    """A hook method that returns the only answer that was held back, and raises if there are several."""

    def only_answer() -> Any:
        answers = _call().answers
        if len(answers) > 1:
            raise PipelineError(
                f"the plugins {' and '.join(map(repr, answers))} both answer {hook}, which takes one answer; "
                "turn one off, or mark its method @harness.hookimpl(trylast=True)",
                key=f"plugins.{list(answers)[-1]}",
            )
        return next(iter(answers.values()), None)

    return only_answer


@contextmanager
def _blaming(plugin: str, hook: str = "its constructor") -> Iterator[None]:
    """Name `plugin` in any exception that leaves the block."""
    try:
        yield
    except PipelineError as error:
        problems = [replace(problem, key=problem.key or f"plugins.{plugin}") for problem in error.problems]
        raise PipelineError(problems) from error
    except Exception as error:
        # An exception passes through every wrapper on its way out, but only the first plugin raised it.
        if not any(note.startswith("raised by the plugin") for note in getattr(error, "__notes__", ())):
            error.add_note(f"raised by the plugin {plugin!r} in {hook}")
        raise


class _Active(dict[str, object]):
    """A stage's plugins by name. Asking for one is how a plugin or a module says that it needs it."""

    def __missing__(self, name: str) -> NoReturn:
        raise PipelineError(
            f"the plugin {name!r} is needed but not on{near_match_hint(name, self)}; add `{name}:` under `plugins`, "
            f"where this stage has {', '.join(self) or 'none'}"
        )


def build_plugins(listed: Mapping[str, Target | object]) -> dict[str, object]:
    plugins = _Active()
    for name, plugin in listed.items():
        with _blaming(name):
            plugins[name] = plugin.build() if isinstance(plugin, Target) else plugin
    return plugins


def lay_out(layout: Layout, hooks: Hooks) -> Layout:
    """Have the plugins declare their groups in `layout`, and complete it."""

    def check_groups(plugin: str, answer: object) -> None:
        if answer is not None:
            raise PipelineError("harness_setup_groups returns nothing; declare groups with `layout.add(name, groups)`")
        _check_fit(layout)

    def check_vae_groups(plugin: str, groups: Any) -> Any:
        if groups is None:
            return None
        trial = copy.deepcopy(layout)
        trial.add("vae", groups)
        _check_fit(trial)
        return trial["vae"]

    hooks.reviewed("harness_setup_groups", check_groups, layout=layout)
    if (groups := hooks.reviewed("harness_vae_groups", check_vae_groups, layout=layout)) is not None:
        layout.add("vae", groups)
    complete(layout)
    return layout


def _check_fit(layout: Layout) -> None:
    """Raise if the groups so far do not fit together. It runs after each plugin, to blame the right one."""
    complete(copy.deepcopy(layout))


def plan_stage(stage: Stage, layout: Layout) -> list[str]:
    """Fill in `layout` for a stage and let its plugins check it. Returns their lines for `harness plan`."""

    def as_lines(plugin: str, answer: object) -> list[str]:
        if not isinstance(answer, Iterable | None):
            raise PipelineError("harness_plan must return lines of text, or nothing")
        return [f"{plugin}: {line}" for line in ([answer] if isinstance(answer, str) else answer or ())]

    plugins = build_plugins(stage.plugins)
    hooks = Hooks(plugins)
    lay_out(layout, hooks)
    answers = hooks.reviewed("harness_plan", as_lines, stage=stage, layout=layout, plugins=plugins)
    return [line for lines in answers for line in lines]
