"""`weights_from`: weights alone, from a stage, a run folder, or a file."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor, nn

from harness.distributed.group import Group
from harness.errors import PipelineError
from harness.pipeline import Weights
from harness.training import tensors
from harness.training.checkpoints import fetching, folder, frozen, reading
from harness.training.state import Samples

KEY = "weights_from"
STAGE_RECORD = "stage.json"
_ALONE = Group([0], 0)


@dataclass(frozen=True)
class Loaded:
    """The weights that a source holds, by their names in a state dict."""

    tensors: dict[str, Any]
    left_out: Samples
    """Frozen parameters that the source does not hold."""


def _strip(values: Mapping[str, Any], prefix: str, only: Collection[str] | None = None) -> dict[str, Any]:
    """The values under `prefix`, by the rest of their keys. With `only`, just those whose rest is in it."""
    under = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
    return {key: value for key, value in under.items() if only is None or key in only}


def _prefix(submodule: str) -> str:
    return f"{submodule}." if submodule else ""


def trained_stages(run_folder: Path) -> list[Path]:
    """The folders of a run's stages that have a checkpoint, in their order. A renamed stage follows its old self."""
    records = [each for each in run_folder.glob(f"*/{STAGE_RECORD}") if ".old-" not in each.parent.name]
    records.sort(key=lambda record: (json.loads(record.read_text())["number"], record.stat().st_mtime_ns))
    return [record.parent for record in records if folder.listed(record.parent)]


def locate(source: str | Path, run_folder: Path) -> Path:
    """The file or checkpoint that a stage's name or a path stands for."""
    path = run_folder / source
    if path.is_file() or (path / folder.MANIFEST).is_file():
        return path
    if not path.exists():
        raise PipelineError(f"{path} does not exist; name an earlier stage, a run folder, or a file of weights", KEY)
    found = [checkpoint for stage in (path, *trained_stages(path)) for checkpoint in folder.listed(stage)]
    if not found:
        raise PipelineError(f"{path} holds no checkpoint; name a stage or run that has trained, or a file", KEY)
    return found[-1]


@dataclass(frozen=True)
class Reader:
    """Reads weights for all of `ranks`, which must use it together. A checkpoint is read once for all of them."""

    allow_pickle: bool
    ranks: Group = _ALONE

    def read(self, path: Path, pick: str, submodule: str = "", only: Collection[str] | None = None) -> Loaded:
        """The weights at a path that `locate` returned.

        With `submodule`, that is what lies under it, or everything if nothing does: the source is then that submodule
        itself. With `only`, it is just those of them.
        """
        path = self.ranks.broadcast_object(path, group_src=0)  # nodes may not yet see the same newest checkpoint
        state = self._open(path, pick)
        if pick == "best":
            return self.read(_best(path, state.get("callbacks", {})), "last", submodule, only)
        weights = _pick(path, state, pick)
        left_out = {} if path.is_file() else state["harness"]["frozen"]
        has_submodule = any(key.startswith(_prefix(submodule)) for key in (*weights, *left_out))
        prefix = _prefix(submodule) if has_submodule else ""
        loaded = Loaded(_strip(weights, prefix, only), _strip(left_out, prefix, only))
        if path.is_file():
            return loaded
        try:
            loaded = replace(loaded, tensors=fetching.fetch(path, loaded.tensors, self.ranks))
        except fetching.Damaged as problem:
            raise _damaged(path, str(problem)) from None
        return self._with_frozen(loaded, prefix, path, state["harness"]["weights_from"])

    def apply(
        self,
        module: nn.Module,
        sources: Iterable[Weights],
        run_folder: Path,
        samples: Samples,
        only: Collection[str] | None = None,
    ) -> Samples:
        """Load `sources` into `module`: all of their weights, or `only` those of these names.

        `samples` are of the module's parameters before. Returns them as they are afterwards.
        """
        for each in sources:
            try:
                target = module.get_submodule(each.submodule)
            except AttributeError:
                children = ", ".join(name for name, _ in module.named_children())
                raise PipelineError(f"the model has no submodule {each.submodule!r}; it has {children}", KEY) from None
            prefix = _prefix(each.submodule)
            wanted = None if only is None else _strip(dict.fromkeys(only), prefix)
            if wanted is not None and not wanted:
                continue
            path = locate(each.source, run_folder)
            loaded = self.read(path, each.pick, each.submodule, wanted)
            load_into(target, loaded, path, _strip(samples, prefix), partly=only is not None)
            # A sharded parameter can be sampled only in the source, and a tied one only in the module.
            in_source = {
                prefix + key: frozen.sample(value) for key, value in loaded.tensors.items() if prefix + key in samples
            }
            samples = samples | in_source | frozen.sample_parameters(module)
        return samples

    def _open(self, path: Path, pick: str) -> dict[str, Any]:
        """What a source holds, before its tensors are read: a file is mapped, and a checkpoint has placeholders."""
        if path.suffix == ".safetensors":
            if pick != "last":
                raise PipelineError(f"{path} holds one set of weights; leave out `:{pick}`", KEY)
            try:
                return {"state_dict": safetensors.torch.load_file(path)}
            except SafetensorError as error:
                raise PipelineError(f"{path} is not a whole safetensors file ({error}); fetch it again", KEY) from None
        needed = ("state_dict", "harness")
        if path.is_file():
            state = reading.load_file(path, self.allow_pickle, needed=needed, mmap=True)
            if not isinstance(state, dict):
                raise PipelineError(f"{path} holds a {type(state).__name__}; save a checkpoint or a state dict", KEY)
            return state
        problem = folder.damage(path, only=(folder.STATE, folder.INDEX)) if self.ranks.rank == 0 else None
        if problem := self.ranks.broadcast_object(problem, group_src=0):
            raise _damaged(path, problem)
        return reading.read_state(path, self.allow_pickle, needed=needed)

    def _with_frozen(self, loaded: Loaded, prefix: str, path: Path, sources: list[tuple[str, str, str]]) -> Loaded:
        """Fetch what the checkpoint left out from where its stage got it. The keys of `loaded` lack `prefix`."""
        found = {}
        left_out = {prefix + key: values for key, values in loaded.left_out.items()}
        for submodule, source, pick in reversed(sources):
            if wanted := _strip(left_out, _prefix(submodule)):
                origin = self.read(locate(source, path.parents[2]), pick, submodule, wanted).tensors
                for key, tensor in origin.items():
                    if frozen.alike(frozen.sample(tensor), wanted[key]):
                        found[_prefix(submodule) + key] = tensor
                        del left_out[_prefix(submodule) + key]
        return Loaded(loaded.tensors | _strip(found, prefix), _strip(left_out, prefix))


def _damaged(path: Path, problem: str) -> PipelineError:
    return PipelineError(f"{path} is damaged: {problem}; name the checkpoint before it, or continue its stage", KEY)


def _pick(path: Path, state: dict[str, Any], pick: str) -> dict[str, Any]:
    weights = dict(state.get("state_dict", state))
    if pick == "last":
        return weights
    callbacks = state.get("callbacks", {})
    offered = [name for name, each in callbacks.items() if isinstance(each, dict) and "weights" in each]
    if pick not in offered:
        raise PipelineError(f"{path} has no {pick!r} weights; use {', '.join(['last', 'best', *offered])}", KEY)
    return {**weights, **callbacks[pick]["weights"]}


def _best(path: Path, callbacks: Mapping[str, Any]) -> Path:
    for state in callbacks.values():
        if isinstance(state, dict) and state.get("monitor") and state.get("best_model_path"):
            best = Path(state["best_model_path"])
            for candidate in (best, path.parent / best.name):  # the run folder may have moved
                if candidate.is_file():
                    return candidate
            raise PipelineError(f"the best checkpoint, {best}, is gone; use the last weights instead", KEY)
    raise PipelineError(f"{path} names no best weights; train with a ModelCheckpoint that has a `monitor`", KEY)


def load_into(module: nn.Module, loaded: Loaded, path: Path, samples: Samples, *, partly: bool = False) -> None:
    """Refuse weights that do not fit `module`, and load them otherwise. `samples` are of its parameters."""
    _check_fit(module.state_dict(), loaded, path, strict=not partly and getattr(module, "strict_loading", True))
    check_left_out(loaded.left_out, samples, path)
    module.load_state_dict(tensors.shard_by_name(loaded.tensors, module), strict=False)


def _check_fit(own: Mapping[str, Any], loaded: Loaded, path: Path, *, strict: bool) -> None:
    theirs = loaded.tensors
    both = [key for key in own if isinstance(own[key], Tensor) and isinstance(theirs.get(key), Tensor)]
    both = [key for key in both if not nn.parameter.is_lazy(own[key])]
    faults = {
        "it lacks": [key for key in own if strict and key not in theirs and key not in loaded.left_out],
        "the model lacks": [key for key in theirs if key not in own],
        "shapes differ for": [
            f"{key} ({list(theirs[key].shape)}, here {list(own[key].shape)})"
            for key in both
            if theirs[key].shape != own[key].shape
        ],
    }
    if found := [f"{fault} {_some(keys)}" for fault, keys in faults.items() if keys]:
        raise PipelineError(
            f"{path} does not fit the model: {'; '.join(found)}. Use the same model, or map submodules to sources", KEY
        )


def check_left_out(left_out: Samples, own: Samples, path: Path) -> None:
    """Refuse a model whose values are not those that the checkpoint at `path` left out for being frozen."""
    if other := [key for key, values in left_out.items() if key in own and not frozen.alike(own[key], values)]:
        raise PipelineError(
            f"{path} leaves out the frozen {_some(other)}, and this model has other values for them; build it as that "
            "stage did (the same seed and pretrained files), or train with `checkpoint.save_frozen: true`",
            KEY,
        )


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:4]) + (f" and {len(keys) - 4} more" if len(keys) > 4 else "")
