"""Adapters, reloads and quantized files, where the model's names differ from the file's."""

import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import shardload
from shrunk_models import CLASS_NAMES, PROMPT, shrunk_model
from support import assert_close, cli, randomise, reference_logits

EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
LORAS = {
    "gpt_neox": {"target_modules": ["lm_head", "dense"]},  # The file says embed_out.
    "phimoe": EXPERTS,  # Stacked, from w1, w2 and w3.
    "nomic_bert": {"target_modules": ["k_proj", "up_proj"]},  # Cut from one Wqkv.
    "qwen3_vl_moe": EXPERTS,  # Transposed.
    "llava": {"target_modules": ["q_proj", "linear_1"]},  # Its parts have moved.
    "kimi_k25": {"target_modules": r".*vision.*\.q_proj"},  # Cut from one tensor, and reordered.
}


def base_model(kind):
    if kind != "nomic_bert":
        return shrunk_model(kind, "causal" if kind in CLASS_NAMES["causal"] else "image-text")
    from transformers import NomicBertConfig, NomicBertForMaskedLM

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
    return randomise(
        NomicBertForMaskedLM(NomicBertConfig(**sizes, num_hidden_layers=1, vocab_size=256))
    )


def with_lora(kind, folder):
    """The base and its adapter are saved in `folder`. Returns the base and peft's merged model."""
    (base := base_model(kind)).save_pretrained(folder / "base")
    config = LoraConfig(r=2, init_lora_weights=False, **LORAS[kind])
    tuned = get_peft_model(copy.deepcopy(base), config)
    tuned.save_pretrained(folder / "lora", save_embedding_layers=False)
    return base, tuned.merge_and_unload()


@pytest.mark.parametrize("kind", LORAS)
def test_an_adapter_has_the_models_names(tmp_path, kind):
    base, merged = with_lora(kind, tmp_path)
    model = randomise(copy.deepcopy(base), seed=9)
    shardload.load_model(model, tmp_path / "base", adapters=[tmp_path / "lora"])
    assert_close(dict(model.state_dict()), dict(merged.state_dict()))
    report = shardload.reload(model, tmp_path / "base")
    assert_close(dict(model.state_dict()), dict(base.state_dict()))
    assert 0 < report.bytes_read < sum(tensor.nbytes for tensor in base.parameters())


def test_an_adapter_of_an_earlier_release_has_the_files_names(tmp_path):
    base, merged = with_lora("gpt_neox", tmp_path)
    for path in (tmp_path / "lora").glob("adapter_*"):
        if path.suffix == ".json":
            path.write_text(path.read_text().replace("lm_head", "embed_out"))
        else:
            tensors = load_file(path).items()
            save_file({n.replace("lm_head", "embed_out"): t.clone() for n, t in tensors}, path)
    shardload.load_model(base, tmp_path / "base", adapters=[tmp_path / "lora"])
    assert_close(dict(base.state_dict()), dict(merged.state_dict()))


@pytest.mark.parametrize("kind", LORAS)
def test_merge_writes_the_files_layout_or_refuses(tmp_path, kind):
    base, merged = with_lora(kind, tmp_path)
    arguments = tmp_path / "base", "--adapter", tmp_path / "lora"
    result = cli("merge", *arguments, "--output", tmp_path / "out")
    if kind in ("kimi_k25", "nomic_bert"):
        assert result.returncode and not (tmp_path / "out").exists()
        assert kind != "kimi_k25" or "another layout" in result.stderr
    else:
        assert result.returncode == 0, result.stderr
        written = type(base).from_pretrained(tmp_path / "out")
        assert_close(dict(written.state_dict()), dict(merged.state_dict()))
    if kind != "nomic_bert":  # It is no causal model.
        planned = cli("plan", *arguments, "--tp", "2")
        assert planned.returncode == 0, planned.stderr


def test_merge_refuses_a_weight_that_keeps_its_name_but_not_its_order(tmp_path, monkeypatch):
    from transformers import conversion_mapping
    from transformers.core_model_loading import Transpose, WeightConverter

    with_lora("gpt_neox", tmp_path)
    name = "attention.dense.weight"  # Square, so no shape gives it away.
    own = conversion_mapping.get_model_conversion_mapping

    def with_transposition(*given, **options):
        return [*own(*given, **options), WeightConverter(name, name, operations=[Transpose(0, 1)])]

    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", with_transposition)
    result = cli(
        "merge", tmp_path / "base", "--adapter", tmp_path / "lora", "--output", tmp_path / "out"
    )
    assert "another layout" in result.stderr and not (tmp_path / "out").exists()


def logits_through_reloads(group, folder):
    base, lora = folder / "base", [folder / "lora"]
    model = shardload.from_pretrained(base, group=group, device="cpu", adapters=lora)
    results = [reference_logits(model, PROMPT)]
    for adapters in ([], lora):
        shardload.reload(model, base, adapters=adapters)
        results.append(reference_logits(model, PROMPT))
    return results


@pytest.mark.parametrize("kind", ["gpt_neox", "phimoe"])
def test_adapters_and_reloads_on_two_ranks(tmp_path, ranks, kind):
    base, merged = with_lora(kind, tmp_path)
    expected = [reference_logits(model, PROMPT) for model in (merged, base, merged)]
    for results in ranks.run(2, logits_through_reloads, tmp_path):
        torch.testing.assert_close(results, expected, atol=1e-4, rtol=1e-4)


def test_quantized_experts_are_stacked(tmp_path):
    (model := shrunk_model("phimoe")).save_pretrained(tmp_path / "fp8")
    model.save_pretrained(tmp_path / "plain")
    quantized = load_file(tmp_path / "plain" / "model.safetensors")
    plain = {name: value.clone() for name, value in quantized.items()}
    for number, name in enumerate(name for name in plain if ".experts." in name):
        scale = torch.tensor((number + 1) / 64)
        codes = (plain[name] / scale).to(torch.float8_e4m3fn)
        quantized |= {name: codes, f"{name}_scale": scale}
        plain[name] = codes.float() * scale
    save_file(quantized, tmp_path / "fp8" / "model.safetensors")
    save_file(plain, tmp_path / "plain" / "model.safetensors")
    config = json.loads((path := tmp_path / "fp8" / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    shardload.load_model(model, tmp_path / "fp8")
    expected = type(model).from_pretrained(tmp_path / "plain")
    assert_close(dict(model.state_dict()), dict(expected.state_dict()))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("parts", [1, 2])
def test_a_square_stack_of_experts_has_the_layout_of_the_other(tmp_path, parts, transposed):
    small = base_model("qwen3_vl_moe")
    text = small.config.text_config
    text.moe_intermediate_size = text.hidden_size // parts
    (base := randomise(type(small)(small.config).eval())).save_pretrained(tmp_path)
    expected = {name: value.clone() for name, value in base.state_dict().items()}
    stacks = {name: value for name, value in expected.items() if ".experts." in name}
    square = next(name for name, value in stacks.items() if value.shape[1] == value.shape[2])
    turned = {name: value.mT.contiguous() for name, value in stacks.items() if transposed}
    save_file(expected | turned, tmp_path / "model.safetensors")
    model = shardload.from_pretrained(tmp_path, device="cpu")
    assert_close(dict(model.state_dict()), expected)
    for given in (stacks, stacks | turned):
        shardload.reload(model, given, partial=True)
        assert_close(dict(model.state_dict()), expected)

    alone = {square: stacks[square]}
    with pytest.raises(shardload.CheckpointError, match="may be stored transposed"):
        shardload.load_model(base, alone, allow_missing="*")
    if transposed:
        with pytest.raises(shardload.CheckpointError, match="could be in either"):
            shardload.reload(model, alone, partial=True)
    else:
        shardload.reload(model, alone, partial=True)
        assert_close(dict(model.state_dict()), expected)
