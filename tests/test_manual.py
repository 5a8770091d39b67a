"""Every code block of the manual is run, or checked by the product. Its tables are in `pipeline/test_references.py`."""

import re
import shlex
import sys
import tomllib
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.distributed.run
import typer
from typer.testing import CliRunner

import harness
from harness.cli.commands import app
from harness.commands import planning
from harness.commands.sweep import grid
from harness.pipeline import bundled
from harness.testing import run_ranks
from harness_plugins.video.generate.command import generate
from tests.manual import DOCS, FENCED, KINDS, PAGES, ROOT, blocks, every, spans, text
from tests.models import Data, Net
from tests.packages import offer
from tests.pipeline import zoo
from tests.plugins.distvae import vaes
from tests.plugins.video.data.videos import scanned, write_counter
from tests.support import pipeline, read_metrics, run_ok, target

COMMANDS = typer.main.get_command(app).commands
OFFERED = typer.Typer(add_completion=False)
OFFERED.command()(generate)
GENERATE = typer.main.get_command(OFFERED)

# Any block of YAML or of commands is checked. Each of the other blocks has a test of its own.
OWN_TESTS = {
    ("../README.md", "python"): 1,  # in trainer/test_ranks.py
    ("architecture.md", "text"): 1,
    ("clusters.md", "text"): 1,  # in launch/test_nodes.py
    ("distvae.md", "python"): 1,
    ("distvae.md", "text"): 1,
    ("failures.md", "text"): 2,  # in launch/test_guard.py and training/test_nets.py
    ("gather-buffer.md", "python"): 3,  # in plugins/gather_buffer/test_runs.py
    ("groups.md", "python"): 1,
    ("large-models.md", "python"): 1,  # in training/test_meta.py
    ("pipelines.md", "text"): 1,
    ("plugins.md", "python"): 5,  # in test_public_api.py
    ("resume.md", "text"): 1,
    ("rollouts.md", "python"): 1,  # in plugins/video/test_prompts.py
    ("runs.md", "text"): 1,  # in cli/test_status.py
    ("sampling.md", "python"): 3,  # the last in training/test_streams.py
    ("trainer.md", "python"): 1,  # in trainer/test_ranks.py
    ("training.md", "text"): 1,  # in cli/test_verify.py
    ("video-data.md", "text"): 1,
}


def test_every_block_has_a_test():
    found = Counter((page, KINDS.get(name, name)) for page in PAGES for name, _ in FENCED.findall(text(page)))
    assert 2 * found.total() == sum(len(re.findall("```|~~~", text(page))) for page in PAGES)
    assert {key: count for key, count in found.items() if key[1] not in ("yaml", "sh")} == OWN_TESTS


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """The folder and the modules that the examples take their reader to have. Returns a stand-in for `pip install`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, page in (("my_module", "plugins.md"), ("denoiser", "gather-buffer.md")):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        exec(blocks(page, "python")[0], vars(sys.modules[name]))
    vars(sys.modules["my_module"]).update(Net=zoo.Net, Data=zoo.Data)
    for name in ("base.yaml", "train.yaml"):
        Path(name).write_text("model: {_target_: my_module.Net}\ntrainer: {devices: 4}\n")
    modules = []

    def install(folder):
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        ((name, cls),) = project["entry-points"]["harness.plugins"].items()
        offer(tmp_path / "site", project["name"], name, cls)
        monkeypatch.syspath_prepend(tmp_path / "site")
        monkeypatch.syspath_prepend(folder.absolute() / "src")
        modules.append(cls.partition(":")[0])

    yield install
    for module in modules:
        sys.modules.pop(module, None)


def cli(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize(("page", "example"), every("yaml"))
def test_pipelines_pass_the_plan(reader, page, example):
    if page.startswith("example-plugin"):
        reader(DOCS / "example-plugin")
    if not example.startswith("extends:"):
        example = f"extends: base.yaml\n{example}"
    Path("example.yaml").write_text(example)
    cli("plan", "example.yaml")


def follow(words, install):
    """Do what a command does, short of training, installing or building."""
    match words:
        case [setting, *rest] if "=" in setting:
            return follow(rest, install)
        case ["srun", *rest]:
            return follow(rest, install)
        case ["python", script, *options] if script.startswith("dist/bundle/"):
            source = (ROOT / script.removeprefix("dist/bundle/")).read_text()
            assert all(f'"{option}"' in source for option in options if option.startswith("--"))
        case ["harness", "doctor", *rest]:
            COMMANDS["doctor"].make_context("doctor", rest)
        case ["harness", "generate", *rest]:
            planning.read("longlive", GENERATE.make_context("generate", rest).params["overrides"] or ())
        case ["torchrun", *rest]:
            options = torch.distributed.run.parse_args(rest)
            checked = follow([options.training_script, *options.training_script_args], install)
            assert options.module
            assert (checked.num_nodes, checked.devices) == (int(options.nnodes), int(options.nproc_per_node))
        case ["harness", "plugins" | "new-plugin", *_]:
            cli(*words[1:])
        case ["harness", "sweep", source, *rest]:
            for point in grid.points(rest):
                follow(["harness", "run", source, *point.overrides], install)
        case ["harness", name, *rest]:
            given = COMMANDS[name].make_context(name, rest).params
            checked = planning.read(given.get("pipeline") or Path(given["run_folder"]).name, given["overrides"] or ())
            if not any(word.partition("=")[2].startswith("/") for word in rest):  # the plan would look for that folder
                planning.plan(checked)
            return checked
        case ["make", goal, *variables]:
            makefile = (ROOT / "Makefile").read_text()
            assert f"\n{goal}:" in makefile
            assert all(f"$({variable.partition('=')[0]})" in makefile for variable in variables)
        case ["python", "-m", module, *_]:
            assert find_spec(module)
        case ["pip", "install", *options, package] if "[" in package:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            assert package in [
                f"{name}[{extra}]" for name in (".", project["name"]) for extra in project["optional-dependencies"]
            ]
            assert all(option.startswith("-") or (ROOT / option).exists() for option in options)
        case ["pip", "install", *_, folder]:
            install(Path(folder) if Path(folder).exists() else ROOT / folder)
        case ["pytest", folder]:
            assert [*Path(folder).glob("tests/test_*.py"), *(ROOT / folder).glob("tests/test_*.py")]
        case _:
            pytest.fail(f"nothing checks the command {words}")
    return None


@pytest.mark.parametrize(("page", "script"), every("sh"))
def test_commands_can_be_followed(reader, page, script):
    for option, variable in (("nodes", "SLURM_JOB_NUM_NODES"), ("ntasks-per-node", "SLURM_NTASKS_PER_NODE")):
        if stated := re.search(rf"#SBATCH --{option}=(\d+)", script):
            script = script.replace(f"${variable}", stated[1])
    for line in script.replace("\\\n", "").splitlines():
        if words := shlex.split(line, comments=True):
            follow(words, reader)


@pytest.mark.parametrize("page", PAGES)
def test_commands_within_the_text_exist(reader, page):
    for span in dict.fromkeys(spans(page)):
        match span.split():
            case ["harness", "run" | "plan" | "verify", name, *_] if name in bundled():
                follow(shlex.split(span), reader)
            case ["harness", name, *_] if not name.startswith("-"):
                assert set(re.findall(r"--[\w-]+", span)) <= set(options_of(name)), span
            case ["make", _, *_] | ["python", "-m", *_] | ["pip", "install", _, *_]:
                follow(shlex.split(span), reader)


def options_of(command):
    parameters = (GENERATE if command == "generate" else COMMANDS[command]).params
    return [option for each in parameters for option in each.opts if option.startswith("--")]


def test_the_table_of_commands_has_every_command_argument_and_option():
    def usage(name):
        arguments = [each for each in COMMANDS[name].params if each.param_type_name == "argument"]
        words = ["key=value" if each.name == "overrides" else each.name.upper() for each in arguments]
        return [name, *words, *options_of(name)]

    rows = re.findall(r"^\| `harness ([^`]*)`", text("training.md"), re.MULTILINE)
    assert [re.findall(r"[\w=-]+", row) for row in rows] == list(map(usage, COMMANDS))


@pytest.mark.ranks
@pytest.mark.parametrize("page", ["groups.md", "sampling.md"])
def test_examples_run(page):
    assert "assert" in blocks(page, "python")[0]
    exec(blocks(page, "python")[0], {})


class FromTheManual(Net):
    def per_sample_losses(self, batch):
        return 0 * self.errors(batch) + batch["index"]

    def training_step(self, batch):
        exec(blocks("sampling.md", "python")[1], names := {})
        return names["training_step"](self, batch)


@pytest.mark.ranks
def test_the_masked_step_logs_the_mean_of_the_real_samples(tmp_path):
    data = target(Data, size=3, shuffle=False)
    run_ok(pipeline(tmp_path, 3, model=target(FromTheManual), data=data, trainer={"max_steps": 1}))
    assert read_metrics(tmp_path / "run/fit")[0]["loss"] == 1


def encode_by_the_manual(context):
    methods = {"harness": SimpleNamespace(context=lambda trainer: context)}
    exec(blocks("distvae.md", "python")[0], methods)
    module, pictures = (
        SimpleNamespace(vae=vaes.build("image").requires_grad_(), trainer=None),
        vaes.pictures("image", 2),
    )
    methods["on_fit_start"](module)
    vaes.assert_same(methods["encode"](module, pictures), module.vae.encode(pictures).latent_dist.mean)
    return module.split is not None


@pytest.mark.ranks
def test_a_module_of_ones_own_encodes_in_a_group_and_alone():
    assert run_ranks(encode_by_the_manual, 3, plugins={"distvae": {"ranks": [[0, 1], [2]]}}) == [True, True, False]


def test_the_sample_of_vae_groups_is_what_plan_prints(reader):
    output = cli("plan", "base.yaml", "plugins.distvae.ranks=[[0, 2], [3, 1]]")
    assert re.findall("VAE group .*", output) == blocks("distvae.md", "text")[0].splitlines()


def test_the_sample_of_mistakes_is_what_is_reported(reader):
    Path("base.yaml").write_text("\n" * 4 + "model:\n  _target_: my_module.Net\n  widht: 8\n")
    Path("demo.yaml").write_text("extends: base.yaml\n\nmax_steps: 5\n")
    with pytest.raises(harness.PipelineError) as caught:
        planning.read("demo.yaml", ["trainer.max_epochs=ten"])
    assert set(map(str, caught.value.problems)) == set(blocks("pipelines.md", "text")[0].splitlines())


def test_the_sample_of_a_scan_is_what_is_reported(reader, tmp_path):
    for name, frames in {"a": 81, "b": 81, "c": 81, "brief": 50}.items():
        write_counter(tmp_path / f"clips/{name}.mp4", frames, rate=30 if name == "brief" else 16)
    Path("clips/metadata.csv").write_text("video,text\na.mp4,x\nb.mp4,x\ngone.mp4,x\nc.mp4,x\nbrief.mp4,x\n")
    with pytest.raises(harness.PipelineError) as caught:
        scanned("clips", frames=81, fps=16)
    (problem,) = caught.value.problems
    reported = problem.message.replace(str(tmp_path), "/data")
    assert sorted(reported.splitlines()) == sorted(blocks("video-data.md", "text")[0].splitlines())


def test_the_sample_of_a_run_folder_names_the_files_of_format_1():
    listed = re.findall(r"[\w-]+\.(?:yaml|jsonl?|pt)\b|\w+(?=/)", blocks("resume.md", "text")[0])
    stored = {path.name for path in (ROOT / "tests/fixtures/format-1/run").rglob("*") if path.parent.name != "tensors"}
    stored = {re.sub(r"rank-\d", "rank-N", name) for name in stored if not name.startswith("step-")}
    assert set(listed) - {"runs", "demo", "logs", "STAGE", "00000100", "plugins", "NAME"} == stored - {"fit"}


def test_the_diagram_and_its_table_have_the_layers_and_the_plugins():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    (layers,) = (each["layers"] for each in project["tool"]["importlinter"]["contracts"] if each["type"] == "layers")
    assert re.findall(r"^\| `(\w+)", text("architecture.md").partition("\n## ")[0], re.MULTILINE) == layers
    (diagram,) = blocks("architecture.md", "text")
    assert set(re.findall(r"(\w+)(?:/|\.py)", diagram)) <= set(layers)
    assert set(diagram.splitlines()[-1].split()) == set(project["project"]["entry-points"]["harness.plugins"])


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text(page)):
        linked = (DOCS / page).parent / path if path else DOCS / page
        assert linked.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
