"""A copy of a VAE that the library may take apart. It shares the original's weights, so it costs no memory."""

import copy
from itertools import chain
from typing import Any

import torch
from distvae.vae import encoder_scale_factor, parallelize_decoder, parallelize_encoder

import harness
from harness_plugins.distvae.checks import check_rows, check_splittable
from harness_plugins.distvae.convolution import use_band_convolutions


class Replica:
    """Holds the split copy that `SplitVAE` computes with, and builds it again if the original gets other weights."""

    def __init__(self, whole: Any, group: harness.Group) -> None:
        self._whole = whole
        self._group = group
        self._weights: list[torch.Tensor] = []
        self._split: Any = None
        self.current()

    @property
    def stride(self) -> int:
        """Rows of a picture for each latent row."""
        return int(encoder_scale_factor(self._whole)) * _patch_size(self._whole)

    def current(self) -> Any:
        """The split copy, in step with whatever has been done to the original since the last call."""
        check_splittable(self._whole)
        weights = list(chain(self._whole.parameters(), self._whole.buffers()))
        if list(map(id, weights)) != list(map(id, self._weights)):
            self._weights = weights
            self._split = self._build()
        for name, value in vars(self._whole).items():
            if name in ("use_tiling", "use_slicing") or name.startswith("tile_"):
                setattr(self._split, name, value)
        return self._split

    def _build(self) -> Any:
        vae = copy.deepcopy(self._whole, {id(weight): weight for weight in self._weights})
        device = vae.device
        # The library initialises new layers before it hands them the old weights.
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            parallelize_encoder(vae, self._group.process_group)
            parallelize_decoder(vae, self._group.process_group)
        use_band_convolutions(vae, self._group)
        if hasattr(vae.decoder, "patchify"):
            # Otherwise the library cuts Wan 2.2's latents in pairs of rows, and refuses an odd number of them.
            vae.decoder.patchify.scale_factor = 1
        for layer in vae.modules():
            if hasattr(layer, "halo_buffer"):
                # Cached buffers would pile up, one for each shape, and outlive the inference mode that made them.
                layer.halo_buffer = None

        # Whole inputs are checked before they get here, so whatever fails these checks is a tile.
        patch, stride, ranks = _patch_size(vae), self.stride, self._group.size
        vae.encoder.register_forward_pre_hook(lambda _, x: check_rows(x[0].shape[-2] * patch, stride, ranks, tile=True))
        vae.decoder.register_forward_pre_hook(lambda _, z: check_rows(z[0].shape[-2], 1, ranks, tile=True))
        return vae.eval()


def _patch_size(vae: Any) -> int:
    """The factor by which Wan 2.2 folds pixels into channels before its encoder."""
    size = vae.config.get("patch_size")
    return size if isinstance(size, int) else 1
