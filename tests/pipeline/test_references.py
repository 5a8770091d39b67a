"""The manual's tables of keys, settings and names: all that exists is listed, and all that is listed exists."""

import inspect
import re
import tomllib

import pytest
from lightning.pytorch import Trainer

import harness
from harness import errors, hookspecs
from harness.discovery import find_plugin
from harness.pipeline import CheckpointSettings, GuardSettings, bundled, loader, staging, trainer
from harness.pipeline.arguments.annotations import alternatives, choices, is_group, kind
from harness.pipeline.arguments.signatures import signature
from harness.pipeline.document import interpolation, nodes, reader, sources
from harness.pipeline.document.scalars import Plain, guess
from harness.pipeline.trainer import RUN_KEYS, trainer_signature
from harness_plugins import video
from harness_plugins.distvae import SplitVAE
from harness_plugins.gather_buffer import Store
from harness_plugins.video import data
from harness_plugins.video.data import columns, tree
from harness_plugins.video.distill.settings import Teacher
from harness_plugins.video.rollout.chained import ClipRollout
from harness_plugins.video.wan.start_from import StartFrom
from tests.manual import PAGES, ROOT, spans, text

PLUGINS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["harness.plugins"]


def table(page, header):
    """The rows of the table whose first line starts with `header`, as lists of cells."""
    _, found, rest = text(page).partition(f"\n| {header} |")
    assert found, f"{page} has no table {header}"
    return [
        [cell.strip() for cell in line.split(" |")]
        for line in (line[1:] for line in rest.split("\n\n")[0].splitlines()[2:])
    ]


def names(cell):
    return re.findall(r"`([\w.-]+)[^`]*`", cell)


def listed(page, header):
    return {name for row in table(page, header) for name in names(row[0])}


def settings(owner):
    return signature(owner).parameters


def group_of(parameter):
    return next((kind(member) for member in alternatives(parameter.annotation) if is_group(member)), None)


def wrong_defaults(rows, defaults):
    """The rows whose second cell is a value, or one for each name, but not the default."""
    words = {"none": None, "off": None, "empty": "", "[]": ()}
    wrong = {}
    for first, second, *_ in rows:
        for name, cell in zip(names(first), second.removesuffix(" s").split(", "), strict=False):
            stated = words.get(cell.strip("`"), guess(Plain(cell.strip("`"))))
            default = defaults.get(name, stated)
            in_words = isinstance(stated, str | None) and default in (None, inspect.Parameter.empty)
            if stated != default and not in_words:
                wrong[name] = (cell, default)
    return wrong


def defaults_of(owner, prefix=""):
    return {prefix + name: parameter.default for name, parameter in settings(owner).items()}


SECTIONS = {
    "checkpoint": CheckpointSettings,
    "guard": GuardSettings,
    "model": video.VideoDiffusion,
    "data": video.VideoData,
}
MODEL = settings(video.VideoDiffusion)
MODEL_TABLES = ("recycling", "rollout")
TABLES = {
    "mesh": ("training.md", "`mesh` setting"),
    "ema": ("training.md", "`ema` setting"),
    "tensor_parallel": ("large-models.md", "`tensor_parallel` setting"),
    "mirror": ("mirror.md", "`mirror` setting"),
    "compile": ("compile.md", "`compile` setting"),
    "video": ("video.md", "`video` setting"),
    "shard_padding": ("sampling.md", "`shard_padding` setting"),
    "gather_buffer": ("gather-buffer.md", "setting"),
}


@pytest.mark.parametrize(
    ("owner", "page", "header"),
    [
        *((find_plugin(name), *place) for name, place in TABLES.items()),
        (video.VideoData, "video-data.md", "setting"),
        (video.VideoDiffusion, "video.md", "`model.`"),
        (StartFrom, "video.md", "`start_from` entry"),
        (Teacher, "distillation.md", "`model.teacher.`"),
        (data.Buckets, "video-data.md", "`buckets.`"),
        (video.FrameAutoencoder, "video.md", "`FrameAutoencoder` argument"),
        *((cls, "video-data.md", f"`{cls.__name__}` argument") for cls in (video.LatentCache, video.PromptData)),
        (group_of(MODEL["recycling"]), "video.md", "`model.recycling.`"),
        (group_of(MODEL["rollout"]), "rollouts.md", "`model.rollout.`"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_table_has_all_settings_with_their_defaults(owner, page, header):
    rows = table(page, header)
    elsewhere = MODEL_TABLES if owner is video.VideoDiffusion else ()
    assert {*listed(page, header), *elsewhere} == set(settings(owner))
    assert wrong_defaults(rows, defaults_of(owner)) == {}
    for row in rows:
        for parameter in (settings(owner)[name] for name in names(row[0])):
            inner = settings(group) if (group := group_of(parameter)) else choices(parameter.annotation)
            assert set(inner) <= set(spans(page)), row[0]


def test_the_settings_outside_of_such_tables_are_listed():
    assert set(PLUGINS) - set(TABLES) == {"distvae"}
    assert listed("distvae.md", "setting") == set(settings(find_plugin("distvae")))
    assert listed("drift-study.md", "`DriftStudy` argument") == set(settings(video.DriftStudy))


def test_the_tables_of_finetuning_have_all_that_it_adds_or_changes():
    page, shared = "video-finetune.md", defaults_of(group_of(MODEL["rollout"]))
    header, defaults = "`VideoFinetune` argument", defaults_of(video.VideoFinetune)
    assert listed(page, header) == set(defaults)
    assert wrong_defaults(table(page, header)[1:], defaults) == {}
    header, defaults = "`VideoFinetune`'s `rollout`", defaults_of(ClipRollout)
    assert listed(page, header) == {name for name, each in defaults.items() if each != shared.get(name, ...)}
    assert wrong_defaults(table(page, header), defaults) == {}


def test_the_table_of_distillation_has_all_of_its_arguments():
    page, header, defaults = "distillation.md", "`VideoDistillation` argument", defaults_of(video.VideoDistillation)
    assert listed(page, header) == set(defaults)
    assert wrong_defaults(table(page, header)[1:], defaults) == {}


def test_the_keys_of_a_pipeline():
    rows = table("pipelines.md", "key | default")
    defaults = defaults_of(CheckpointSettings, "checkpoint.") | defaults_of(GuardSettings, "guard.")
    keys = {"extends", *staging.TOP_KEYS, *defaults, *(f"trainer.{key}" for key in RUN_KEYS)}
    assert listed("pipelines.md", "key | default") == keys - {"checkpoint", "guard", *staging.START_KEYS}
    assert {name.split(".")[0] for row in rows if row[2] == "yes" for name in names(row[0])} == set(staging.SHARED_KEYS)
    assert listed("pipelines.md", "key |") == set(staging.STAGE_KEYS) - set(staging.SHARED_KEYS)
    assert wrong_defaults(rows + table("failures.md", "setting"), defaults) == {}


def test_the_limits_of_a_pipeline():
    stated = re.findall(r"\d[\d,]*", " ".join(row[1] for row in table("pipelines.md", "limit")))
    assert [int(number.replace(",", "")) for number in stated] == [
        *(reader.MAX_BYTES, sources.MAX_FILES, nodes.MAX_DEPTH, nodes.MAX_VALUES, nodes.MAX_CHARACTERS),
        *(interpolation.MAX_CHAIN, staging.MAX_STAGES, staging.MAX_VALUES_IN_STAGES, errors.MAX_PROBLEMS),
        *(trainer.MAX_DEVICES, trainer.MAX_RANKS, loader.MAX_TIMEOUT),
    ]


def exists(key):
    section, *path = key.split(".")
    if section == "plugins":
        section, *path = path
    if section in PLUGINS:
        known = settings(find_plugin(section))
    elif section == "trainer":  # the Trainer's attributes are written in the same way
        return path[0] in (*trainer_signature().parameters, "_target_") or hasattr(Trainer, path[0])
    else:
        known = settings(SECTIONS[section]) if section in SECTIONS else {}
    if section == "model":
        known = {**known, **settings(video.VideoDistillation), **settings(video.VideoFinetune)}
    for name in path:
        if name not in known:
            return False
        known = settings(group) if (group := group_of(known[name])) else {}
    return section in (*PLUGINS, *SECTIONS)


@pytest.mark.parametrize("page", PAGES)
def test_the_keys_and_hooks_within_the_text_exist(page):
    of_any_module = page in ("pipelines.md", "moving-over.md", "training.md")
    sections = {"plugins", "trainer", *PLUGINS, *SECTIONS} - ({"model", "data"} if of_any_module else set())
    keys = (
        re.match(r"(\w+)(?:\.\w+)+(?![\w(])", span)
        for span in spans(page)
        if not span.endswith((".pt", ".py", ".safetensors"))
    )
    assert [key[0] for key in keys if key and key[1] in sections and not exists(key[0])] == []
    hooks = set(re.findall(r"\bharness_(?!plugins)\w+", " ".join(spans(page))))
    assert hooks <= {*vars(hookspecs), *vars(video.hookspecs)}


def public(cls):
    return {name for name in (*vars(cls), *inspect.get_annotations(cls)) if not name.startswith("_")}


@pytest.mark.parametrize(
    ("cls", "page", "headers"),
    [
        (harness.Group, "groups.md", ["attribute", "collective"]),
        (harness.Batch, "sampling.md", ["`batch.`"]),
        (Store, "gather-buffer.md", ["call"]),
        (SplitVAE, "distvae.md", ["member"]),
        (data.VideoBatch, "video-data.md", ["batch key"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_table_has_all_members_with_their_arguments(cls, page, headers):
    cells = " ".join(row[0] for header in headers for row in table(page, header))
    assigned = re.findall(r"self\.([a-z]\w*)\b", inspect.getsource(cls))
    documented = {name for name in names(cells) if "." not in name}
    assert public(cls) <= documented <= {*public(cls), *assigned}
    for name, arguments in re.findall(r"`(\w+)\((.*?)\)`", cells):
        assert set(re.findall(r"(\w+)=", arguments)) <= set(settings(getattr(cls, name))), name


def test_the_video_plugins_classes_and_pipelines():
    assert listed("video.md", "class") == set(video.__all__) - {"Video"}
    assert listed("video.md", "pipeline") == set(bundled()) - {"minimal"}


def test_the_names_and_formats_of_video_folders():
    page = "video-data.md"
    cells = dict(re.findall(r"^\| (path|caption) column \| (.*) \|", text(page), re.MULTILINE))
    assert tuple(re.findall("`(.*?)`", cells["path"])) == columns.PATH_NAMES
    assert tuple(re.findall("`(.*?)`", cells["caption"])) == columns.CAPTION_NAMES
    formats = re.search(r"^(.*) are read, in any size", text(page), re.MULTILINE)[1]
    assert {f".{name}" for name in re.split(", | and ", formats)} == set(tree.VIDEO_SUFFIXES)
    for name, arguments in re.findall(r"^\| `(\w+)\((.*?)\)`", text(page), re.MULTILINE):
        assert [each.partition("=")[0] for each in arguments.split(", ")] == list(settings(getattr(data, name)))
