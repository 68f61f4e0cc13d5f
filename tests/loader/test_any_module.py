"""`load_model` on plain modules, and the examples of docs/guides/engines.md."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from doc_blocks import run_doc
from foreign_engine import Engine, expected_shard
from shardload import CheckpointError, load_model
from support import TOKENS, assert_close, randomise, reference_logits, tiny_model

SMALL = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(3)
        self.head = nn.Linear(4, 5)
        self.head.weight = self.embed.weight
        self.temperature = nn.Parameter(torch.rand(()))
        self.register_buffer("mask", torch.rand(3) > 0.5)


@pytest.fixture
def reference():
    model = randomise(Plain()).train()
    model.norm(torch.randn(2, 3, 2, 2))
    return model


def saved(path, model, without=()):
    tensors = {n: t.contiguous().clone() for n, t in model.state_dict().items() if n not in without}
    save_file(tensors, path / "model.safetensors")
    return path


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("without", [(), ("head.weight",), ("embed.weight",)])
def test_parameters_buffers_and_ties(reference, tmp_path, device, without):
    with torch.device(device):
        model = Plain()
    load_model(model, saved(tmp_path, reference, without), device="cpu")
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=0, rtol=0)
    assert model.head.weight is model.embed.weight
    assert all(param.requires_grad for param in model.parameters())


def test_strict_unless_allowed_by_name(reference, tmp_path):
    source = saved(tmp_path, reference, ["norm.running_var", "head.bias"])
    model = Plain()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(CheckpointError, match=r"'norm\.running_var' is missing"):
        load_model(model, source, allow_missing="head")
    torch.testing.assert_close(dict(model.state_dict()), before)
    report = load_model(model, source, allow_missing=["head", "*.running_var"])
    kept = {name: before[name] for name in ("norm.running_var", "head.bias")}
    torch.testing.assert_close(dict(model.state_dict()), {**reference.state_dict(), **kept})
    assert kept.keys() <= report.skipped.keys()
    with pytest.raises(CheckpointError, match="no values to keep"):
        load_model(Plain().to("meta"), source, allow_missing=list(kept), device="cpu")


def test_bert(tmp_path):
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(**SMALL, intermediate_size=8)
    reference = randomise(BertForMaskedLM(config))
    reference.save_pretrained(tmp_path)
    model = BertForMaskedLM(config).eval()
    load_model(model, tmp_path)
    assert_close(reference_logits(model), reference_logits(reference))
    with pytest.raises(CheckpointError, match=r"position_ids.*meta device"):
        load_model(model.to("meta"), tmp_path, device="cpu")


@pytest.mark.parametrize("headless", [False, True])
def test_gpt2_on_the_meta_device(tmp_path, headless):
    from transformers import GPT2Config, GPT2LMHeadModel

    reference = randomise(GPT2LMHeadModel(GPT2Config(**SMALL, bos_token_id=0, eos_token_id=0)))
    (reference.transformer if headless else reference).save_pretrained(tmp_path)
    with torch.device("meta"):
        model = GPT2LMHeadModel(reference.config).eval()
    load_model(model, tmp_path, device="cpu")
    assert_close(reference_logits(model, TOKENS), reference_logits(reference, TOKENS))


def test_documented_llama_on_the_meta_device(llama_reference, tmp_path):
    llama_reference.save_pretrained(tmp_path / "my-model")
    model = run_doc("guides/engines.md", "Any module", tmp_path)["model"]
    assert_close(reference_logits(model), reference_logits(llama_reference))


def documented_mlp(group, folder, x, width):
    given = {"group": group, "hidden": x.shape[-1], "width": width}
    return run_doc("guides/engines.md", "Our layers in your model", folder, **given)["mlp"](x)


def test_documented_layers(llama_reference, tmp_path, ranks):
    llama_reference.save_pretrained(tmp_path / "my-model")
    config = llama_reference.config
    x = torch.randn(3, config.hidden_size)
    for result in ranks.run(2, documented_mlp, tmp_path, x, config.intermediate_size):
        assert_close(result, llama_reference.model.layers[0].mlp(x))


def test_documented_engine_with_an_adapter(tmp_path):
    from peft import LoraConfig, get_peft_model

    sizes = {"vocab_size": 40, "intermediate_size": 48, "num_attention_heads": 8}
    reference = tiny_model("qwen2", **sizes, num_key_value_heads=4)
    reference.save_pretrained(tmp_path / "my-model")
    lora = LoraConfig(target_modules=["k_proj", "down_proj"], init_lora_weights=False)
    tuned = get_peft_model(reference, lora)
    tuned.save_pretrained(tmp_path / "my-lora")
    given = {"Engine": Engine, "config": reference.config, "tp_rank": 1, "tp_size": 2}
    model = run_doc("guides/engines.md", "Your own weight loaders", tmp_path, **given)["model"]
    expected = expected_shard(tuned.merge_and_unload().state_dict(), 1, 2)
    assert_close(dict(model.state_dict()), expected)
