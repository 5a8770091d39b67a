import sys

import pytest

from harness import Layout, PipelineError, hookimpl, hookspec
from harness.commands import planning
from harness.discovery import find_plugin
from harness.manager import Hooks, lay_out


def plugin(options=None, **methods):
    return type("Plugin", (), {name: hookimpl(**options or {})(method) for name, method in methods.items()})()


def vae_groups(answer, **options):
    return plugin(options, harness_vae_groups=lambda self: answer)


@pytest.mark.parametrize(
    ("faulty", "complaint"),
    [
        (plugin(harness_calbacks=lambda self: []), "is no hook (did you mean 'harness_callbacks'?)"),
        (plugin(harness_plan=lambda self, layuot: []), "takes 'layuot' (did you mean 'layout'?)"),
        (type("Plugin", (), {"harness_plan": lambda self: []})(), "mark it with @harness.hookimpl"),
        (plugin({"wrapper": True}, harness_plan=lambda self: []), "but has no `yield`"),
        (object(), "implements no hook"),
    ],
)
def test_a_faulty_plugin_is_refused_by_name(faulty, complaint):
    with pytest.raises(PipelineError, match=r"^plugins\.mine: ") as caught:
        Hooks({"mine": faulty})
    assert complaint in str(caught.value)


@pytest.mark.parametrize(("name", "complaint"), [("json.dumps", "is not a class"), ("absent.Cls", "does not import")])
def test_a_bad_import_path_is_refused(name, complaint):
    with pytest.raises(PipelineError, match=complaint):
        find_plugin(name)


class Quiet:
    @hookimpl
    def harness_callbacks(self):
        return []


def test_an_import_path_may_be_spelt_like_an_entry_point(monkeypatch):
    monkeypatch.setitem(sys.modules, "my_module", sys.modules[__name__])
    assert find_plugin("my_module:Quiet") is find_plugin("my_module.Quiet") is Quiet


def test_plugins_are_called_in_listed_order_between_first_and_last():
    def saying(word, **options):
        return plugin(options, harness_callbacks=lambda self: word)

    listed = {"a": saying("a", trylast=True), "b": saying("b"), "quiet": saying(None), "c": saying("c")}
    assert Hooks(listed | {"d": saying("d", tryfirst=True)}).harness_callbacks() == ["d", "b", "c", "a"]


def test_a_fallback_is_asked_only_without_another_answer():
    fallback = vae_groups("fallback", trylast=True)
    assert Hooks({"a": fallback, "b": vae_groups("own")}).harness_vae_groups(layout=None) == "own"
    assert Hooks({"a": fallback, "b": vae_groups(None)}).harness_vae_groups(layout=None) == "fallback"


def test_two_answers_name_both_plugins():
    with pytest.raises(PipelineError, match="the plugins 'a' and 'b' both answer harness_vae_groups"):
        Hooks({"a": vae_groups("one"), "b": vae_groups("two")}).harness_vae_groups(layout=None)


@pytest.mark.parametrize("groups", [[[0, 5]], [[0]]])
def test_bad_vae_groups_are_blamed_on_the_plugin_that_answered(groups):
    with pytest.raises(PipelineError, match=r"^plugins\.b: the group 'vae'"):
        lay_out(Layout.uniform(2), Hooks({"a": vae_groups(None), "b": vae_groups(groups)}))


def test_an_exception_names_the_plugin_even_from_a_lazy_answer():
    hooks = Hooks({"lazy": plugin(harness_batch_sampler=lambda self, rank: (yield 1 / rank))})
    shares = hooks.harness_batch_sampler(rank=0)
    with pytest.raises(ZeroDivisionError, match="raised by the plugin 'lazy' in harness_batch_sampler"):
        next(shares)


def test_a_plugin_that_needs_another_is_told_what_to_list():
    needy = {"needy": plugin(harness_plan=lambda self, plugins: [f"decay {plugins['ema'].decay}"])}
    with pytest.raises(PipelineError, match=r"plugins\.needy: the plugin 'ema' is needed but not on; add `ema:`"):
        planning.plan(planning.read("minimal", instances=needy))
    (plan,) = planning.plan(planning.read("minimal", ["plugins.ema.decay=0.5"], needy))
    assert "needy: decay 0.5" in plan.lines


def bracket(word, **options):
    def wrap(self):
        return f"{word}({(yield)})"

    return plugin({"wrapper": True, **options}, harness_vae_groups=wrap)


def test_wrappers_see_the_one_answer_and_the_first_listed_is_outermost():
    stock = vae_groups("stock", trylast=True)
    listed = {"a": bracket("a"), "stock": stock, "b": bracket("b"), "c": bracket("c", tryfirst=True)}
    assert Hooks(listed).harness_vae_groups(layout=None) == "c(a(b(stock)))"
    assert Hooks(listed | {"own": vae_groups("own")}).harness_vae_groups(layout=None) == "c(a(b(own)))"


def test_a_wrapper_can_recover_and_is_not_blamed_for_what_passes_through_it():
    def recover(self):
        try:
            return (yield)
        except ZeroDivisionError:
            return "recovered"

    failing = {"outer": bracket("outer"), "inner": plugin(harness_vae_groups=lambda self: 1 / 0)}
    with pytest.raises(ZeroDivisionError) as caught:
        Hooks(failing).harness_vae_groups(layout=None)
    assert caught.value.__notes__ == ["raised by the plugin 'inner' in harness_vae_groups"]
    hooks = Hooks({"safe": plugin({"wrapper": True}, harness_vae_groups=recover), **failing})
    assert hooks.harness_vae_groups(layout=None) == "recovered"


def test_an_old_style_wrapper_works():
    def replace(self):
        (yield).force_result("forced")

    listed = {"old": plugin({"hookwrapper": True}, harness_vae_groups=replace), "own": vae_groups("own")}
    assert Hooks(listed).harness_vae_groups(layout=None) == "forced"


def test_keyword_only_arguments_and_those_with_defaults_are_passed():
    def take(self, size=None, *, rank, training=None):
        return size, rank, training

    hooks = Hooks({"mine": plugin(harness_batch_sampler=take)})
    assert hooks.harness_batch_sampler(batches=[], batch_size=1, rank=2, size=3, training=True) == (3, 2, True)


class Greeter:
    @hookspec(firstresult=True)
    def greeting(self, name):
        """A hook of a plugin's own."""

    @hookimpl
    def harness_add_hooks(self, manager):
        manager.add_hookspecs(type(self))


def test_a_plugin_declares_a_hook_that_one_listed_before_it_implements():
    polite = plugin({"specname": "greeting"}, any_name=lambda self, name: f"hello {name}")
    assert Hooks({"polite": polite, "greeter": Greeter()}).greeting(name="you") == "hello you"
    with pytest.raises(PipelineError, match="list that one or mark the method `optionalhook=True`"):
        Hooks({"polite": polite})


def test_an_optional_hook_needs_no_declaration():
    optional = plugin({"optionalhook": True}, greeting=lambda self, name: name)
    assert Hooks({"optional": optional, "greeter": Greeter()}).greeting(name="you") == "you"
    with pytest.raises(AttributeError, match="no hook 'greeting' is declared"):
        Hooks({"optional": optional}).greeting(name="you")


def test_a_hook_may_call_another():
    listed = {
        "caller": plugin(harness_vae_groups=lambda self, layout: (hooks.greeting(name="inner"), layout)),
        "later": plugin(harness_vae_groups=lambda self, layout: seen.append(layout)),
        "echo": plugin(greeting=lambda self, name: name),
    }
    hooks, seen = Hooks(listed | {"greeter": Greeter()}), []
    assert hooks.harness_vae_groups(layout="outer") == ("inner", "outer")
    assert seen == ["outer"]


def test_pluggy_traces_the_calls():
    lines = []

    def trace(self, manager):
        manager.trace.root.setwriter(lines.append)
        manager.enable_tracing()

    Hooks({"tracer": plugin(harness_add_hooks=trace), "own": vae_groups("own")}).harness_vae_groups(layout=None)
    assert "finish harness_vae_groups --> own" in "".join(lines)


def test_what_a_wrapper_returns_is_checked_like_any_answer():
    def adds(self):
        return [*(yield), "one more"]

    def forgets(self):
        yield

    (plan,) = planning.plan(planning.read("minimal", instances={"w": plugin({"wrapper": True}, harness_plan=adds)}))
    assert "w: one more" in plan.lines
    assert not any(line.startswith("w: ") for line in plan.lines if line != "w: one more")
    with pytest.raises(PipelineError, match=r"plugins\.w: a wrapper must return the list of answers"):
        planning.plan(planning.read("minimal", instances={"w": plugin({"wrapper": True}, harness_plan=forgets)}))
