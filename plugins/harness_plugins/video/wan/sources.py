"""Where the networks come from: a Wan pipeline in diffusers' layout, LongLive's weights, or configs alone."""

import hashlib
import inspect
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.models.autoencoders.autoencoder_kl import AutoencoderKL
from diffusers.models.autoencoders.autoencoder_kl_wan import AutoencoderKLWan
from diffusers.models.transformers.transformer_wan import WanTransformer3DModel
from huggingface_hub.errors import HFValidationError
from PIL import Image

import harness
from harness_plugins.video.data.contents import digests
from harness_plugins.video.wan import hub, mapped
from harness_plugins.video.wan.geometry import Geometry
from harness_plugins.video.wan.longlive import load_longlive
from harness_plugins.video.wan.variant import HIGH, LOW, Variant

Config = dict[str, Any]

logger = logging.getLogger(__name__)

_ENCODERS = ("vae", "text_encoder", "tokenizer", "image_encoder", "image_processor")
_CONFIG_FILES = {
    "tokenizer": "tokenizer_config.json",
    "image_processor": "preprocessor_config.json",
    "scheduler": "scheduler_config.json",
}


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

    def variant(self, *, download: bool = True) -> Variant:
        """Reads configs only, as `geometry` does."""
        if self.transformer is not None:
            # A model that trains from scratch can learn to take frames, and has no second expert.
            return Variant.of({"expand_timesteps": True}, self.transformer, has_second=False)
        index = self._optional_json("model_index.json", download)
        if self.pretrained is not None and not index and not self._local_folder():
            logger.warning(
                "Cannot get the model_index.json of %s, so it is taken to be T2V or I2V with one transformer.",
                self.pretrained,
            )
        transformer = self._optional_json(_config_file(HIGH), download)
        return Variant.of(index, transformer, has_second=self._lists(_config_file(LOW), download))

    def shapes(self, part: str = HIGH) -> dict[str, torch.Size]:
        """Those of a transformer's parameters."""
        with torch.device("meta"):
            model: Any = WanTransformer3DModel.from_config(self._config(part))
        return {name: each.shape for name, each in model.named_parameters()}

    def load_transformer(self, longlive: Path | None = None, *, part: str = HIGH) -> WanTransformer3DModel:
        if longlive is not None:
            return load_longlive(longlive, self._config(part))
        model: WanTransformer3DModel = self._load(WanTransformer3DModel, part, self.transformer)
        return model.train()

    def map_transformer(self, part: str = HIGH) -> tuple[WanTransformer3DModel, mapped.Values]:
        """The transformer on `meta`, and its weights. One that is not in safetensors files is loaded instead."""
        if self.transformer is None:
            with self._reading(part):
                if mapped.has_safetensors(folder := self._folder(part)):
                    model = self.empty_transformer(part)
                    return model, mapped.values_for(model, folder)
        return self.load_transformer(part=part), {}

    def transformer_weights(self, part: str) -> dict[str, torch.Tensor]:
        """A transformer's state dict, mapped from its files where that is possible."""
        model, values = self.map_transformer(part)
        return dict(model.state_dict()) | mapped.by_name(model, values)

    def map_text_encoder(self, dtype: torch.dtype) -> tuple[Any, Any, mapped.Values]:
        """The tokenizer, and the encoder as `map_transformer` gives the transformer."""
        with self._reading("text_encoder"):
            if not mapped.has_safetensors(folder := self._folder("text_encoder")):
                return *self.load_text_encoder(dtype), {}
            encoder = self._empty_text_encoder(dtype)
            values = mapped.values_for(encoder, folder)
        return self.load_tokenizer(), encoder, values

    def empty_transformer(self, part: str = HIGH) -> WanTransformer3DModel:
        """Its parameters are on `meta`."""
        from accelerate import init_empty_weights

        # This draws from the global generator just as `from_pretrained` does, which builds in float32 under any
        # precision. So the adapters that are drawn next do not depend on whether the model is sharded.
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            with init_empty_weights():
                model: WanTransformer3DModel = WanTransformer3DModel.from_config(self._config(part))
        finally:
            torch.set_default_dtype(default)
        return model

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
        return self.load_tokenizer(), encoder.requires_grad_(False).eval()

    def load_image_encoder(self) -> tuple[Any, Any]:
        """For Wan 2.1 I2V: a function from frames [B, 3, H, W] to what CLIP takes, and the frozen CLIP encoder."""
        from transformers import CLIPImageProcessor, CLIPVisionModel

        with self._reading("image_processor"):
            processor = CLIPImageProcessor.from_pretrained(self._folder("image_processor"))
        with self._reading("image_encoder"):
            encoder = CLIPVisionModel.from_pretrained(self._folder("image_encoder"), dtype=torch.float32)
        return partial(_prepare_images, processor), encoder.requires_grad_(False).eval()

    def load_scheduler(self) -> Any:
        """The scheduler that the stock pipeline samples with."""
        config = self._config("scheduler")
        return getattr(diffusers, config["_class_name"]).from_config(config)

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with self._reading("tokenizer"):
            return AutoTokenizer.from_pretrained(self._folder("tokenizer"))

    def pin(self) -> None:
        """If `pretrained` is a name on the hub, record its revision in the run folder before any rank needs it."""
        if self.pretrained is not None:
            self._config("vae" if self.vae is None else "text_encoder")

    def fingerprint(self, vae: torch.nn.Module | None, *, by_times: bool = False) -> str:
        """Changes with the VAE and the other encoders. `vae` is read only if its weights are not `pretrained`'s.

        `by_times` gives that of the first release, which knew files by their sizes and times.
        """
        digest = hashlib.sha256(repr(self.vae).encode())
        root = None if self.pretrained is None else self._local_folder()
        if root is not None:
            files = [file for part in _ENCODERS for file in sorted((root / part).glob("*"))]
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
        with self._reading(part):
            return self._json(_config_file(part), download)

    def _json(self, file: str, download: bool) -> Config:
        if download or self._local_folder():
            root = self._root(file)
        else:
            try:
                root = hub.cached(str(self.pretrained), file)
            except (OSError, HFValidationError) as error:
                raise LookupError(self.pretrained) from error
        config: Config = json.loads((root / file).read_bytes())
        return config

    def _optional_json(self, file: str, download: bool) -> Config:
        """Empty for a file that is not there: a folder, or the hub's cache, may hold just the parts that were used."""
        if self.pretrained is None:
            return {}
        with self._reading(file):
            try:
                return self._json(file, download)
            except OSError:
                return {}

    def _lists(self, file: str, download: bool) -> bool:
        """Whether the pipeline is known to have `file`, which need not have been downloaded."""
        if self.pretrained is None:
            return False
        if (folder := self._local_folder()) is not None:
            return (folder / file).is_file()
        with self._reading(HIGH):
            return download and file in (hub.resolve(self.pretrained, _config_file(HIGH)).files or ())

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
        file = _config_file(part)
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


def _prepare_images(processor: Any, frames: torch.Tensor) -> Any:
    """The stock pipeline hands the processor pictures of bytes, which it rounds again after scaling them."""
    pictures = frames.add(1).mul(127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1).cpu().numpy()
    return processor(images=[Image.fromarray(each) for each in pictures], return_tensors="pt")["pixel_values"]


def _config_file(part: str) -> str:
    return f"{part}/{_CONFIG_FILES.get(part, 'config.json')}"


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
