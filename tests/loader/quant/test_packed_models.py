"""Packed models against the weights that the formats' own libraries decompress, and peft."""

import contextlib
import json

import pytest
import torch

import shardload
from adapter_support import edit_tensors, logits_of, train
from gguf_files import quantized_as, transformers_model, write_model
from packed_models import LINEAR_FORMATS, packable_model, random_weight, save_packed, save_tensors
from quantized_models import (
    ASYMMETRIC,
    CHANNEL,
    FP8,
    INT4,
    INT8,
    groups_of,
    save_quantized,
    scheme,
    to_fp8,
)
from shardload import CheckpointError, ParallelGroup
from shardload.loader.quant.packed_weight import is_packed
from shardload.loader.ranks import checks
from shardload.loader.transfer import packed as packing
from support import TOKENS, assert_close, cli, reference_logits, tiny_model

INT4_GROUPS = scheme(INT4 | groups_of(12) | ASYMMETRIC, "pack-quantized")
MIXED = [
    scheme(INT4 | groups_of(12) | ASYMMETRIC, "pack-quantized", ["re:.*(q|gate|down)_proj"]),
    scheme(INT8 | groups_of(6), "pack-quantized", ["re:.*k_proj"]),
    scheme(FP8 | CHANNEL, "float-quantized", ["re:.*(o|up)_proj"]),
]  # v_proj stays in floats, within a fused weight that is packed.


def tiny(model_type="qwen2", seed=0, **settings):
    # Ranks cut rows of 36 and 60 values within groups and words.
    return tiny_model(model_type, seed, hidden_size=36, intermediate_size=60, **settings)


@pytest.fixture(scope="module")
def int4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int4")
    return folder, save_quantized(tiny(), folder, INT4_GROUPS)


def load(source, quantized="packed", **options):
    return shardload.from_pretrained(source, device="cpu", quantized=quantized, **options)


def packed_logits(group, source, **options):
    model = load(source, group=group, **options)
    assert any(map(is_packed, model.parameters()))
    if hasattr(model, "can_generate"):
        return reference_logits(model)
    return model(torch.tensor(TOKENS))


def assert_packed_equals(ranks, source, expected, sizes=(1, 3), **options):
    for size in sizes:
        for logits in ranks.run(size, packed_logits, source, **options):
            assert_close(logits, expected)


def test_mixed_schemes_give_the_library_s_logits_on_any_ranks(ranks, tmp_path):
    reference = save_quantized(tiny(), tmp_path, *MIXED)
    assert_packed_equals(ranks, tmp_path, reference_logits(reference), sizes=(1, 2, 3))


@pytest.mark.parametrize("name", LINEAR_FORMATS)
def test_every_format_gives_the_logits_of_its_values(ranks, tmp_path, name):
    reference = save_packed(packable_model(), tmp_path, name)
    assert_packed_equals(ranks, tmp_path, reference_logits(reference), sizes=(3,))


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_gpt_oss_keeps_its_experts_in_mxfp4(ranks, tmp_path, expert_parallel):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    oss = tiny_model("gpt_oss", num_local_experts=2, num_experts_per_tok=2, **sizes)
    tensors = dict(oss.state_dict())
    for name, parameter in oss.named_parameters():
        if parameter.dim() == 3:
            stored, parameter.data = random_weight("mxfp4", *parameter.shape[:0:-1])
            tensors |= {name + part.removeprefix("weight"): t for part, t in stored.items()}
            del tensors[name]
    stated = {"quantization_config": {"quant_method": "mxfp4"}}
    save_tensors(tmp_path, tensors, json.loads(oss.config.to_json_string()) | stated)
    expected, options = reference_logits(oss), {"expert_parallel": expert_parallel}
    assert_packed_equals(ranks, tmp_path, expected, sizes=(2,), **options)


def test_a_model_of_transformers_is_packed_too(ranks, tmp_path):
    reference = save_quantized(tiny("gemma3_text"), tmp_path, INT4_GROUPS)
    assert_packed_equals(ranks, tmp_path, reference_logits(reference), sizes=(1, 2))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "olmoe"])
@pytest.mark.parametrize("expert_parallel", [False, True])
def test_experts_in_block_fp8(ranks, tmp_path, model_type, expert_parallel):
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "head_dim": 4}
    tiny(model_type, **sizes).save_pretrained(tmp_path / "plain")
    values = load_file(tmp_path / "plain/model.safetensors")
    stored = dict(values)
    for name in [name for name in values if name.endswith("_proj.weight")]:
        stored[name], stored[f"{name}_scale_inv"], values[name] = to_fp8(values[name], (16, 10))
    config = json.loads((tmp_path / "plain/config.json").read_text())
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 10]}}
    folder = save_tensors(tmp_path / "fp8", stored, config | fp8)
    reference = AutoModelForCausalLM.from_pretrained(save_tensors(tmp_path / "ref", values, config))
    expected = reference_logits(reference)
    assert_packed_equals(ranks, folder, expected, (3,), expert_parallel=expert_parallel)


def test_a_gguf_s_tied_embedding_is_packed_and_stays_tied(ranks, tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 32}
    sizes |= {"num_attention_heads": 3, "tie_word_embeddings": True}
    path = write_model(tmp_path / "m.gguf", tiny_model("llama", **sizes), quantized_as("Q4_0"))
    model = load(path)
    assert is_packed(model.lm_head.weight)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.load_report.bytes_held <= path.stat().st_size
    expected = reference_logits(transformers_model(path))
    assert_packed_equals(ranks, path, expected, dtype="float32")


def test_each_rank_s_packed_weights_stand_for_its_dequantized_ones(int4):
    for rank in range(3):
        packed, dense = (
            load(int4[0], mode, group=ParallelGroup(rank, 3)).state_dict()
            for mode in ("packed", "dequantize")
        )
        found = {name: tensor.clone() for name, tensor in packed.items()}
        torch.testing.assert_close(found, dict(dense), atol=0, rtol=0)


@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_gives_peft_s_logits(ranks, int4, tmp_path, use_dora):
    folder, reference = int4
    targets = ["q_proj", "o_proj", "up_proj"]
    expected = logits_of(train(reference, tmp_path, target_modules=targets, use_dora=use_dora))
    assert_packed_equals(ranks, folder, expected, adapters=[tmp_path])


def test_a_lora_lies_beside_the_codes_and_a_swap_reads_only_it(int4, tmp_path):
    folder, reference = int4
    adapted = train(reference, tmp_path)
    lora_bytes = sum(p.nbytes for name, p in adapted.named_parameters() if "lora_" in name)
    model = load(folder)
    bare, weight = model.load_report.bytes_held, model.model.layers[0].mlp.down_proj.weight
    assert load(folder, adapters=[tmp_path]).load_report.bytes_held == bare + lora_bytes

    assert shardload.reload(model, folder, adapters=[tmp_path]).bytes_read == lora_bytes
    assert_close(model(torch.tensor(TOKENS)), logits_of(adapted))
    assert shardload.reload(model, folder).bytes_read == 0
    assert_close(model(torch.tensor(TOKENS)), reference_logits(reference))
    assert model.model.layers[0].mlp.down_proj.weight is weight


def test_load_model_refills_a_packed_model(int4, tmp_path):
    model, reference = load(int4[0]), save_quantized(tiny(seed=1), tmp_path, *MIXED)
    shardload.load_model(model, tmp_path)
    assert is_packed(model.model.layers[0].mlp.down_proj.weight)
    assert_close(model(torch.tensor(TOKENS)), reference_logits(reference))


def logits_after_each_reload(group, first, *others):
    model, found = load(first, group=group), []
    for source in others:
        with contextlib.suppress(CheckpointError):
            shardload.reload(model, source)
        found.append(model(torch.tensor(TOKENS)))
    return found


def test_reloads_take_any_scheme_and_a_refused_one_changes_nothing(ranks, int4, tmp_path):
    other = save_quantized(tiny(seed=1), tmp_path / "other", *MIXED)
    save_quantized(tiny(seed=2), tmp_path / "damaged", INT4_GROUPS)
    scale = "model.layers.1.mlp.up_proj.weight_scale"
    edit_tensors(tmp_path / "damaged/model.safetensors", lambda t: t | {scale: t[scale] / 0})
    (plain := tiny(seed=3)).save_pretrained(tmp_path / "plain")
    sources = [tmp_path / "other", tmp_path / "damaged", tmp_path / "plain", int4[0]]
    for found in ranks.run(2, logits_after_each_reload, int4[0], *sources):
        for logits, reference in zip(found, [other, other, plain, int4[1]], strict=True):
            assert_close(logits, reference_logits(reference))


def test_a_scale_of_nan_within_a_block_is_refused_unless_allowed(tmp_path):
    def encode(name, array):
        kind, data = quantized_as("Q8_0")(name, array)
        if name == "blk.1.ffn_up.weight":
            data[3, :2] = 0xFF
        return kind, data

    sizes = {"hidden_size": 96, "intermediate_size": 64, "head_dim": 32, "num_attention_heads": 3}
    path = write_model(tmp_path / "m.gguf", tiny_model("llama", **sizes), encode)
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.up_proj.*NaN"):
        load(path)
    assert is_packed(load(path, allow_values=["*.up_proj.weight"]).lm_head.weight)


def choice_with_free_bytes(group, source, free_by_rank):
    pools = {f"{checks.MACHINE}{group.rank}": free_by_rank[group.rank]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checks, "memory_pools", lambda: pools)
        model = load(source, "auto", group=group)
    report = model.load_report
    return any(map(is_packed, model.parameters())), report.backends["quantized weights"], report


def test_auto_packs_on_all_ranks_if_one_lacks_room_to_run(ranks, int4):
    plenty = ranks.run(2, choice_with_free_bytes, int4[0], [10**9, 10**9])
    assert [packed for packed, *_ in plenty] == [False, False]
    assert plenty[0][1].startswith("dequantized, since that fits")

    barely = plenty[1][2].bytes_held / packing.SHARE_FOR_WEIGHTS - 8
    tight = ranks.run(2, choice_with_free_bytes, int4[0], [10**9, int(barely)])
    assert [packed for packed, *_ in tight] == [True, True]
    assert tight[0][1] == tight[1][1]
    assert tight[0][1].startswith("packed, since") and "rank 1" in tight[0][1]


def test_the_choice_is_checked_and_means_nothing_for_plain_weights(llama):
    with pytest.raises(ValueError, match="auto, packed or dequantize"):
        load(llama, "int4")
    model = load(llama)
    assert not any(map(is_packed, model.parameters()))
    assert "quantized weights" not in model.load_report.backends


def test_plan_shows_both_sizes_as_the_loads_have_them(int4):
    planned = json.loads(cli("plan", int4[0], "--tp", 3, "--json").stdout)["ranks"][1]
    for key, mode in (("bytes_held", "dequantize"), ("bytes_packed", "packed")):
        assert planned[key] == load(int4[0], mode, group=ParallelGroup(1, 3)).load_report.bytes_held
    budget = (planned["bytes_held"] + planned["bytes_packed"]) // 2
    shown = cli("plan", int4[0], "--tp", 3, "--rank", 1, "--gpu-memory", f"{budget}B").stdout
    assert "holds packed" in shown and "will load, packed" in shown


def test_the_flag_reaches_the_load(int4):
    done = cli("load", int4[0], "--device", "cpu", "--quantized", "packed")
    assert done.returncode == 0 and "packed, as asked" in done.stdout
