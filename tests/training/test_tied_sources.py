"""`weights_from` a folder of `save_pretrained`, which holds tied embeddings under one key."""

import pytest
import safetensors.torch
import torch
from torch import nn

from tests.models import Net
from tests.support import harness_cli, pipeline, run_ok, target

transformers = pytest.importorskip("transformers")
pytest.importorskip("transformers.models.llama.modeling_llama")  # once, for all the forks


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, tie_word_embeddings=True, **sizes))


class Beside(Net):
    def __init__(self, device: str):
        super().__init__()
        with torch.device(device):
            self.lm: nn.Module = llama().requires_grad_(False)


@pytest.mark.ranks
@pytest.mark.parametrize(("device", "devices"), [("meta", 2), ("cpu", 1)])
def test_tied_embeddings_are_loaded_resumed_and_exported(tmp_path, device, devices):
    (saved := llama()).save_pretrained(tmp_path / "lm", max_shard_size="1KB")
    sections = {"plugins": {"mesh": {"fsdp": devices}}, "weights_from": {"lm": str(tmp_path / "lm")}}
    path = pipeline(tmp_path, devices, model=target(Beside, device=device), **sections)
    run_ok(path, "trainer.max_steps=1")
    assert "Resuming from step 1" in run_ok(path, "trainer.max_steps=2")
    result = harness_cli("export", tmp_path / "run", tmp_path / "out.safetensors")
    assert result.status == 0, result.output
    exported = safetensors.torch.load_file(tmp_path / "out.safetensors")
    torch.testing.assert_close({key: exported[f"lm.{key}"] for key in saved.state_dict()}, dict(saved.state_dict()))
