"""`weights_from`: weights alone, from a stage, a run folder, or a file."""

import copy
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from harness.distributed.group import Group
from harness.errors import PipelineError, first_few
from harness.pipeline import Weights
from harness.training import empty, optimizers, tensors
from harness.training.checkpoints import adapted, fetching, folder, frozen, reading, relocation, shards, sources
from harness.training.checkpoints.best import NoSuchPick, best_file
from harness.training.checkpoints.sources import KEY, locate, trained_stages
from harness.training.state import Samples

__all__ = ["Loaded", "Reader", "check_left_out", "load_into", "locate", "trained_stages"]

_ALONE = Group([0], 0)
_FOR_TRAINING = ("state_dict", "optimizer_states", "harness", optimizers.KEY, "hyper_parameters", "hparams_type")


@dataclass(frozen=True)
class Loaded:
    """The weights that a source holds, by their names in a state dict."""

    tensors: dict[str, Any]
    left_out: Samples
    """Frozen parameters that the source does not hold."""
    origins: tuple[str, ...] = ()
    """The sources of the source's own stage, in which those were looked for."""


def _strip(values: Mapping[str, Any], prefix: str, only: Collection[str] | None = None) -> dict[str, Any]:
    """The values under `prefix`, by the rest of their keys. With `only`, just those whose rest is in it."""
    under = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
    return {key: value for key, value in under.items() if only is None or key in only}


def _prefix(submodule: str) -> str:
    return f"{submodule}." if submodule else ""


def _place_of(submodule: str, theirs: Collection[str], own: Collection[str]) -> str:
    """The prefix under which a source with the keys `theirs` holds a submodule with the keys `own`.

    A teacher has another name than it was trained under, so the source's only child that fits will do as well.
    """
    if any(key.startswith(_prefix(submodule)) for key in theirs):
        return _prefix(submodule)
    if any(key in own for key in theirs):
        return ""
    children = {key.partition(".")[0] for key in theirs if key.partition(".")[2] in own}
    return _prefix(children.pop()) if len(children) == 1 else ""


@dataclass(frozen=True)
class Reader:
    """Reads weights for all of `ranks`, which must use it together. A checkpoint is read once for all of them."""

    allow_pickle: bool
    ranks: Group = _ALONE

    def read(
        self,
        path: Path,
        pick: str,
        submodule: str = "",
        only: Collection[str] | None = None,
        into: Mapping[str, Tensor] | None = None,
        like: Collection[str] = (),
    ) -> Loaded:
        """The weights at a path that `locate` returned.

        With `submodule`, that is what lies under it or, if nothing does, under the one child that fits, or else
        everything. With `only`, it is just those of them. A checkpoint's tensors are written straight `into` these.
        Layers that have adapters in the keys `like`, or in `only`, come under those keys.
        """
        path = self.ranks.broadcast_object(path, group_src=0)  # nodes may not yet see the same newest checkpoint
        state = self._open(path, pick)
        if pick == "best":
            return self.read(self._best(path, state), "last", submodule, only, like=like)
        weights = _pick(path, state, pick)
        left_out = {} if path.is_file() else state["harness"]["frozen"]
        prefix = _place_of(submodule, [*weights, *left_out], adapted.with_plain_keys([*like, *(only or ())]))
        wanted = None if only is None else adapted.with_plain_keys(only)
        loaded = Loaded(_strip(weights, prefix, wanted), _strip(left_out, prefix, wanted))
        like = [*like, *(only or ())]
        loaded = replace(loaded, tensors=adapted.renamed(loaded.tensors, like))
        if path.is_file():
            return loaded
        try:
            loaded = replace(loaded, tensors=fetching.fetch(path, loaded.tensors, self.ranks, into or {}))
        except fetching.Damaged as problem:
            raise _damaged(path, str(problem)) from None
        # Frozen weights are looked for under the keys that they had in that stage, so they are renamed only now.
        loaded = self._with_frozen(loaded, prefix, path, state["harness"]["weights_from"])
        return Loaded(adapted.renamed(loaded.tensors, like), adapted.renamed(loaded.left_out, like), loaded.origins)

    def apply(
        self,
        module: nn.Module,
        origins: Iterable[Weights],
        run_folder: Path,
        samples: Samples,
        only: Collection[str] | None = None,
    ) -> Samples:
        """Load `origins` into `module`: all of their weights, or `only` those of these names.

        `samples` are of the module's parameters before. Returns them as they are afterwards. If `only` holds samples
        too, it takes just the weights that match those, from whichever checkpoint of a source still has them.
        """
        for each in origins:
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
            if isinstance(only, Mapping):
                known = _strip(only, prefix)
                loaded = Loaded(self._recover([each.source], run_folder, each.pick, each.submodule, known), {})
            else:
                keys = tensors.plain_keys(target.state_dict())
                loaded = self.read(path, each.pick, each.submodule, wanted, empty.targets(target), like=keys)
            loaded = _with_ties(loaded, target)
            load_into(target, loaded, path, _strip(samples, prefix), partly=only is not None)
            # A sharded parameter can be sampled only in the source, and a tied one only in the module.
            in_source = {
                prefix + key: frozen.sample(value, exact=frozen.is_exact(samples[prefix + key]))
                for key, value in loaded.tensors.items()
                if prefix + key in samples
            }
            samples = samples | in_source | frozen.sample_parameters(module, but=in_source)
        return samples

    def read_rest(
        self, path: Path, pick: str, keys: Collection[str] | None, callbacks: Collection[str]
    ) -> dict[str, Any] | None:
        """What a checkpoint holds beside its weights and optimizers, or just `keys` of that, if it is one.

        Of the callbacks' states, it keeps those with these keys.
        """
        path = self.ranks.broadcast_object(path, group_src=0)
        state = self._open(path, pick)
        if pick == "best":
            return self.read_rest(self._best(path, state), "last", keys, callbacks)
        if "pytorch-lightning_version" not in state:
            return None
        wanted = tuple(key for key in state if not key.endswith(_FOR_TRAINING) and (keys is None or key in keys))
        file = path if path.is_file() else path / folder.STATE
        whole = reading.load_file(file, self.allow_pickle, needed=("pytorch-lightning_version", *wanted))
        rest = {key: whole[key] for key in ("pytorch-lightning_version", *wanted)}
        rest["callbacks"] = {key: each for key, each in rest.get("callbacks", {}).items() if key in callbacks}
        try:
            return rest if path.is_file() else fetching.fetch(path, rest, self.ranks, {})
        except fetching.Damaged as problem:
            raise _damaged(path, str(problem)) from None

    def check(self, path: Path, pick: str) -> None:
        """Refuse a source that cannot be opened or has no such weights, without reading its tensors."""
        state = self._open(path, pick)
        if pick == "best":
            self._best(path, state)
        else:
            _pick(path, state, pick)

    def _best(self, path: Path, state: dict[str, Any]) -> Path:
        return best_file(path, state, lambda file: self._open(file, "last"))

    def _open(self, path: Path, pick: str) -> dict[str, Any]:
        """What a source holds, before its tensors are read: a file is mapped, and a checkpoint has placeholders."""
        if shards.is_safetensors(path):
            if pick != "last":
                raise PipelineError(f"{path} holds one set of weights; leave out `:{pick}`", KEY)
            return {"state_dict": shards.load(path)}
        needed = ("state_dict", "harness")
        if path.is_file():
            state = reading.load_file(path, self.allow_pickle, needed=needed, mmap=True)
            if not isinstance(state, dict):
                raise PipelineError(f"{path} holds a {type(state).__name__}; save a checkpoint or a state dict", KEY)
            return state
        problem = folder.damage(path, only=(folder.STATE, folder.INDEX)) if self.ranks.rank == 0 else None
        if problem := self.ranks.broadcast_object(problem, group_src=0):
            raise _damaged(path, problem)
        return relocation.follow(reading.read_state(path, self.allow_pickle, needed=needed), path)

    def _with_frozen(self, loaded: Loaded, prefix: str, path: Path, origins: list[tuple[str, str, str]]) -> Loaded:
        """Fetch what the checkpoint left out from where its stage got it. The keys of `loaded` lack `prefix`."""
        found: dict[str, Any] = {}
        left_out = {prefix + key: values for key, values in loaded.left_out.items()}
        stage = path.parent.parent
        for submodule, source, pick in reversed(origins):
            if wanted := _strip(left_out, _prefix(submodule)):
                places: list[str | Path] = [source, *sources.last_named(stage, submodule)]
                for key, tensor in self._recover(places, stage.parent, pick, submodule, wanted).items():
                    found[_prefix(submodule) + key] = tensor
                    del left_out[_prefix(submodule) + key]
        named = tuple(source for _, source, _ in origins)
        return Loaded(loaded.tensors | _strip(found, prefix), _strip(left_out, prefix), named)

    def _recover(
        self, places: Iterable[str | Path], run_folder: Path, pick: str, submodule: str, wanted: Samples
    ) -> dict[str, Tensor]:
        """Those of the `wanted` frozen weights that one of `places` still holds, with just the values they had."""
        versions = [each for place in places for each in sources.versions(place, run_folder)]
        found: dict[str, Tensor] = {}
        for version in self.ranks.broadcast_object(list(dict.fromkeys(versions)), group_src=0):
            try:
                held = self.read(version, pick, submodule, wanted.keys() - found.keys()).tensors
            except NoSuchPick:  # an early checkpoint may have no best weights yet, nor an average
                continue
            found |= {key: each for key, each in held.items() if frozen.alike(frozen.sample(each), wanted[key])}
            if len(found) == len(wanted):
                break
        return found


def _damaged(path: Path, problem: str) -> PipelineError:
    remedy = "run its pipeline again, which goes back to the checkpoint before it, or name that one"
    return PipelineError(f"{path} is damaged: {problem}; {remedy}", KEY)


def _pick(path: Path, state: dict[str, Any], pick: str) -> dict[str, Any]:
    weights = tensors.plain_keys(dict(state.get("state_dict", state)))
    if pick == "last":
        return weights
    callbacks = state.get("callbacks", {})
    offered = [name for name, each in callbacks.items() if isinstance(each, dict) and "weights" in each]
    if pick not in offered:
        raise NoSuchPick(f"{path} has no {pick!r} weights; use {', '.join(['last', 'best', *offered])}", KEY)
    return {**weights, **tensors.plain_keys(callbacks[pick]["weights"])}


def _with_ties(loaded: Loaded, module: nn.Module) -> Loaded:
    """`loaded` with a tied weight under all of its keys. `save_pretrained` writes it under only one."""
    named = tensors.parameters(module)
    held = {each: loaded.tensors[key] for key, each in named.items() if key in loaded.tensors}
    tied = {key: held[each] for key, each in named.items() if each in held and key not in loaded.tensors}
    if not tied:
        return loaded
    left_out = {key: each for key, each in loaded.left_out.items() if key not in tied}
    return replace(loaded, tensors=loaded.tensors | tied, left_out=left_out)


def load_into(module: nn.Module, loaded: Loaded, path: Path, samples: Samples, *, partly: bool = False) -> None:
    """Refuse weights that do not fit `module`, and load them otherwise. `samples` are of its parameters."""
    loaded = _with_ties(loaded, module)
    _check_fit(
        tensors.plain_keys(module.state_dict()),
        loaded,
        path,
        strict=not partly and getattr(module, "strict_loading", True),
    )
    # A parameter that is frozen there may be trainable here, and then it has only been sampled roughly so far.
    named = tensors.parameters(module)
    rough = [key for key in loaded.left_out if key in named and not frozen.is_exact(samples.get(key))]
    samples = samples | {key: frozen.sample(named[key]) for key in rough if frozen.has_values(named[key])}
    check_left_out(loaded.left_out, samples, path, loaded.origins)
    into = empty.targets(module)
    given = copy.copy(loaded.tensors)  # keeps the `_metadata` of a state dict
    given.update({key: empty.fill_by_name(into, key, given[key]) for key in given if key in into})
    module.load_state_dict(tensors.fit_keys(tensors.shard_by_name(given, module), module), strict=False)


def _check_fit(own: Mapping[str, Any], loaded: Loaded, path: Path, *, strict: bool) -> None:
    theirs = loaded.tensors
    both = [key for key in own if isinstance(own[key], Tensor) and isinstance(theirs.get(key), Tensor)]
    both = [key for key in both if not nn.parameter.is_lazy(own[key])]
    held = {*theirs, *loaded.left_out}
    held |= adapted.new_adapters(own, held)
    faults = {
        "it lacks": [key for key in own if strict and key not in held],
        "the model lacks": [key for key in theirs if key not in own],
        "shapes differ for": [
            f"{key} ({list(theirs[key].shape)}, here {list(own[key].shape)})"
            for key in both
            if theirs[key].shape != own[key].shape
        ],
    }
    if found := [f"{fault} {first_few(keys, 4)}" for fault, keys in faults.items() if keys]:
        raise PipelineError(
            f"{path} does not fit the model: {'; '.join(found)}. Use the same model, or map submodules to sources", KEY
        )


def check_left_out(left_out: Samples, own: Samples, path: Path, origins: Collection[str] = ()) -> None:
    """Refuse a model whose values are not those that the checkpoint at `path` left out for being frozen."""
    if other := [key for key, values in left_out.items() if key in own and not frozen.alike(own[key], values)]:
        named = f" ({', '.join(origins)})" if origins else ""
        raise PipelineError(
            f"{path} leaves out the frozen {first_few(other, 4)}, and this model has other values for them; "
            "build it as that stage did (the same seed and pretrained files), and bring back what its "
            f"`weights_from`{named} held then, if it has any; or train with `checkpoint.save_frozen: true`",
            KEY,
        )
