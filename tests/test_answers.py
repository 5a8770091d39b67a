"""A hook that answers with the wrong kind of thing is refused in its plugin's name."""

import pytest
from lightning.pytorch import Callback

import harness
from tests.support import pipeline

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize(
    ("hook", "answer"),
    [
        ("harness_setup_groups", [[0]]),
        ("harness_plan", 3),
        ("harness_callbacks", [Callback]),
        ("harness_batch_sampler", [[0, 1]]),
    ],
)
def test_a_wrong_answer_names_the_plugin(tmp_path, hook, answer):
    plugin = type("Confused", (), {hook: harness.hookimpl(lambda self: answer)})()
    with pytest.raises(harness.PipelineError, match=f"plugins.confused: {hook}"):
        harness.run(pipeline(tmp_path, 1, trainer={"max_steps": 1}), plugins={"confused": plugin})
