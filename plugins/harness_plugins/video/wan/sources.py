"""Where the networks come from: a Wan pipeline in diffusers' layout, LongLive's weights, or configs alone."""

import hashlib
import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl import AutoencoderKL
from diffusers.models.autoencoders.autoencoder_kl_wan import AutoencoderKLWan
from diffusers.models.transformers.transformer_wan import WanTransformer3DModel
from huggingface_hub.errors import HFValidationError

import harness
from harness_plugins.video.data.contents import digests
from harness_plugins.video.wan import hub, mapped
from harness_plugins.video.wan.geometry import Geometry
from harness_plugins.video.wan.longlive import load_longlive

Config = dict[str, Any]


@dataclass(frozen=True)
class Sources:
    """Loads a module's networks, and reads their configs for the checks that run before any weights load.

    A config that is given takes the place of that part of `pretrained`, and starts from random weights.
    """

    pretrained: str | None
    transformer: Config | None = None
    vae: Config | None = None

    def geometry(self, *, download: bool = True) -> Geometry:
        """Reads configs only. Without `download`, raises `LookupError` for a model that is not on this machine."""
        transformer = _complete(WanTransformer3DModel, self._config("transformer", download), "model.transformer")
        vae = self._config("vae", download)
        return Geometry.of(transformer, _complete(_vae_class(vae), vae, "model.vae"))

    def load_transformer(self, longlive: Path | None = None) -> WanTransformer3DModel:
        if longlive is not None:
            return load_longlive(longlive, self._config("transformer"))
        model: WanTransformer3DModel = self._load(WanTransformer3DModel, "transformer", self.transformer)
        return model.train()

    def map_transformer(self) -> tuple[WanTransformer3DModel, mapped.Values]:
        """The transformer on `meta`, and its weights. One that is not in safetensors files is loaded instead."""
        if self.transformer is None:
            with self._reading("transformer"):
                if mapped.has_safetensors(folder := self._folder("transformer")):
                    model = self._empty_transformer()
                    return model, mapped.values_for(model, folder)
        return self.load_transformer(), {}

    def map_text_encoder(self, dtype: torch.dtype) -> tuple[Any, Any, mapped.Values]:
        """The tokenizer, and the encoder as `map_transformer` gives the transformer."""
        with self._reading("text_encoder"):
            if not mapped.has_safetensors(folder := self._folder("text_encoder")):
                return *self.load_text_encoder(dtype), {}
            encoder = self._empty_text_encoder(dtype)
            values = mapped.values_for(encoder, folder)
        return self._load_tokenizer(), encoder, values

    def _empty_transformer(self) -> Any:
        from accelerate import init_empty_weights

        with init_empty_weights():  # it draws from the global generator just as `from_pretrained` does
            model: Any = WanTransformer3DModel.from_config(self._config("transformer"))
        return model.float()

    def _empty_text_encoder(self, dtype: torch.dtype) -> Any:
        from transformers import UMT5Config, UMT5EncoderModel

        with torch.device("meta"):
            encoder: Any = UMT5EncoderModel(UMT5Config(**self._config("text_encoder")))
        return encoder.to(dtype).requires_grad_(False).eval()

    def load_vae(self) -> Any:
        """In evaluation mode, and frozen."""
        return self._load(_vae_class(self._config("vae")), "vae", self.vae).requires_grad_(False).eval()

    def load_text_encoder(self, dtype: torch.dtype) -> tuple[Any, Any]:
        """The tokenizer, and the frozen encoder."""
        from transformers import UMT5EncoderModel

        with self._reading("text_encoder"):
            encoder = UMT5EncoderModel.from_pretrained(self._folder("text_encoder"), dtype=dtype)
        return self._load_tokenizer(), encoder.requires_grad_(False).eval()

    def _load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with self._reading("tokenizer"):
            return AutoTokenizer.from_pretrained(self._folder("tokenizer"))

    def pin(self) -> None:
        """If `pretrained` is a name on the hub, record its revision in the run folder before any rank needs it."""
        if self.pretrained is not None:
            self._config("vae" if self.vae is None else "text_encoder")

    def fingerprint(self, vae: torch.nn.Module | None, *, by_times: bool = False) -> str:
        """Changes with the VAE and the text encoder. `vae` is read only if its weights are not `pretrained`'s.

        `by_times` gives that of the first release, which knew files by their sizes and times.
        """
        digest = hashlib.sha256(repr(self.vae).encode())
        root = None if self.pretrained is None else self._local_folder()
        if root is not None:
            files = [file for part in ("vae", "text_encoder", "tokenizer") for file in sorted((root / part).glob("*"))]
            if by_times:
                facts: list[object] = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
            else:
                facts = [(file.name, each) for file, each in digests(root, filter(Path.is_file, files)).items()]
            digest.update("".join(map(repr, facts)).encode())
        else:
            digest.update(repr(self.pretrained).encode())
        if self.vae is not None and vae is not None:
            for weight in vae.state_dict().values():
                digest.update(weight.float().cpu().numpy().tobytes())
        return digest.hexdigest()

    def _config(self, part: str, download: bool = True) -> Config:
        given = {"vae": self.vae, "transformer": self.transformer}.get(part)
        if given is not None:
            return given
        if not download and self._is_missing_folder():
            raise LookupError(self.pretrained)
        file = f"{part}/config.json"
        with self._reading(part):
            if download or self._local_folder():
                root = self._root(file)
            else:
                try:
                    root = hub.cached(str(self.pretrained), file)
                except (OSError, HFValidationError) as error:
                    raise LookupError(self.pretrained) from error
            config: Config = json.loads((root / file).read_bytes())
        return config

    def _load(self, cls: Any, part: str, config: Config | None) -> Any:
        if config is not None:
            return cls.from_config(_complete(cls, config, f"model.{part}"))
        with self._reading(part):
            return cls.from_pretrained(self._folder(part), torch_dtype=torch.float32)

    def _local_folder(self) -> Path | None:
        path = Path(str(self.pretrained)).expanduser()
        return path if path.is_dir() else None

    def _root(self, file: str) -> Path:
        """The pipeline's folder, with `file` in it."""
        return self._local_folder() or hub.resolve(str(self.pretrained), file).fetch(file)

    def _folder(self, part: str) -> Path:
        """The folder of `part`, with all of its files."""
        file = f"{part}/{'tokenizer_config' if part == 'tokenizer' else 'config'}.json"
        if not self._local_folder():
            hub.resolve(str(self.pretrained), file).fetch_folder(part)
        folder = self._root(file) / part
        if not folder.is_dir():  # Otherwise a loader would take the path for a name on the hub.
            raise FileNotFoundError(f"there is no {part}/")
        return folder

    def _is_missing_folder(self) -> bool:
        """No name on the hub begins as these paths do."""
        name = self.pretrained or ""
        return name.startswith(("/", "~", ".")) and not Path(name).expanduser().exists()

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        if self.pretrained is None:
            message = f"there is no {part}; name a Wan pipeline here, or give a config as `model.{part}`"
            raise harness.PipelineError(message, key="model.pretrained")
        try:
            if self._is_missing_folder():  # Otherwise `./models/wan` would be taken for the hub's `models/wan`.
                raise FileNotFoundError("there is no such folder")
            yield
        except (OSError, HFValidationError, json.JSONDecodeError) as error:
            raise harness.PipelineError(
                f"cannot load the {part} of {self.pretrained!r}: {str(error).splitlines()[0].rstrip('.')}. Name a hub "
                "repository or a folder in diffusers' layout, with transformer/, vae/, text_encoder/ and tokenizer/",
                key="model.pretrained",
            ) from error


def _vae_class(config: Config) -> Any:
    classes = {cls.__name__: cls for cls in (AutoencoderKL, AutoencoderKLWan)}
    name = config.get("_class_name", "AutoencoderKL")
    if name not in classes:
        raise harness.PipelineError(f"a {name} is not supported; use {' or '.join(classes)}", key="model.vae")
    return classes[name]


def _complete(cls: Any, config: Mapping[str, Any], key: str) -> Config:
    """`config` with the defaults of `cls`. diffusers would ignore a misspelt key."""
    defaults = {name: p.default for name, p in inspect.signature(cls.__init__).parameters.items() if name != "self"}
    if "_diffusers_version" not in config:
        for name in config.keys() - defaults.keys() - {"_class_name"}:
            near = get_close_matches(name, defaults) or defaults
            message = f"{cls.__name__} has no such setting; use one of {', '.join(near)}"
            raise harness.PipelineError(message, key=f"{key}.{name}")
    return defaults | {name: value for name, value in config.items() if name in defaults}
