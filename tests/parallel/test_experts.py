"""Mixtral, Qwen3-MoE and DeepSeek-V2 against transformers, and the experts layer against slices."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardload
from shardload import CheckpointError, ParallelGroup
from shardload.parallel import ParallelExperts
from support import TOKENS, assert_close, cli, edit_json, reference_logits, tiny_model

YARN = {
    "factor": 40,
    "original_max_position_embeddings": 16,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": 0.707,
    "mscale_all_dim": 0.707,
}
DEEPSEEK = {
    "hidden_size": 20,
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 7,
    "moe_intermediate_size": 11,
    "num_experts_per_tok": 3,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "max_position_embeddings": 640,
}
MODELS = {
    "mixtral": ("mixtral", {"num_local_experts": 5, "sliding_window": 6}),
    "qwen3": (
        "qwen3_moe",
        {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 13}
        | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    ),
    "qwen3-sparse-step": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 2}
        | {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 4},
    ),
    "deepseek-lite": (
        "deepseek_v2",
        {**DEEPSEEK, "q_lora_rank": None, "n_routed_experts": 7}
        | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, **YARN}},
    ),
    "deepseek-grouped": (
        "deepseek_v2",
        {**DEEPSEEK, "q_lora_rank": 9, "n_routed_experts": 8, "routed_scaling_factor": 2.5}
        | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
        | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """By name: the reference, its folder with a tensor per expert, and its stacked folder."""
    result = {}
    for name, (model_type, settings) in MODELS.items():
        reference = tiny_model(model_type, **copy.deepcopy(settings))
        reference.set_experts_implementation("eager")  # The default needs widths of 16 bytes.
        separate, stacked = tmp_path_factory.mktemp(name), tmp_path_factory.mktemp(name)
        reference.save_pretrained(separate)
        reference.save_pretrained(stacked, save_original_format=False)
        assert any(".experts.0." in key for key in load_file(separate / "model.safetensors"))
        assert not any(".experts.0." in key for key in load_file(stacked / "model.safetensors"))
        result[name] = reference, separate, stacked
    return result


def logits_of(group, source, **options):
    model = shardload.from_pretrained(source, group=group, device="cpu", **options)
    output = model(torch.tensor([TOKENS]))
    return getattr(output, "logits", output)[0]


def logits_of_each_layout(group, *folders):
    return [logits_of(group, f, expert_parallel=whole) for f in folders for whole in (False, True)]


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_transformers_for_both_splits_and_both_layouts(ranks, saved, name, size):
    reference, *folders = saved[name]
    expected = reference_logits(reference)
    for results in ranks.run(size, logits_of_each_layout, *folders):
        for logits in results:
            assert_close(logits, expected)


def generated(group, source):
    model = shardload.from_pretrained(source, group=group, device="cpu", expert_parallel=True)
    return shardload.generate(model, TOKENS, max_tokens=8)


@pytest.mark.parametrize("name", ["mixtral", "deepseek-lite"])
def test_generation_equals_transformers(ranks, saved, name):
    reference, folder, _ = saved[name]
    for result in ranks.run(3, generated, folder):
        logprobs = reference_logits(reference, TOKENS + result.token_ids).log_softmax(-1)
        best = logprobs[len(TOKENS) - 1 : -1].max(-1)
        assert result.token_ids == best.indices.tolist() and len(result.token_ids) == 8
        assert_close(torch.tensor(result.logprobs), best.values)


@pytest.mark.parametrize("name", ["qwen3", "deepseek-lite"])
def test_bfloat16_is_close_to_transformers(saved, name):
    reference, folder, _ = saved[name]
    halved = type(reference).from_pretrained(
        folder, dtype=torch.bfloat16, experts_implementation="eager"
    )
    logits = logits_of(None, folder, dtype="bfloat16")
    torch.testing.assert_close(logits, reference_logits(halved), atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ("name", "removed", "added"),
    [
        ("mixtral", ["rope_parameters", "rms_norm_eps", "num_experts_per_tok"], {}),
        ("qwen3", ["num_local_experts"], {"num_experts": 7, "max_window_layers": 48}),
        (
            "deepseek-lite",
            ["rope_parameters", "head_dim", "qk_head_dim", "mlp_bias"],
            {"rope_theta": 500, "rope_scaling": {"type": "yarn", **YARN}, "moe_layer_freq": 1}
            | {"scoring_func": "softmax", "n_group": 1, "topk_group": 1, "seq_aux": True}
            | {"auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV2Config"}},
        ),
    ],
)
def test_configs_as_they_were_published(saved, tmp_path, name, removed, added):
    reference, folder, _ = saved[name]
    shutil.copy(folder / "model.safetensors", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in removed} | added
    (tmp_path / "config.json").write_text(json.dumps(config))
    checkpoint = shardload.open_checkpoint(tmp_path)
    assert_close(logits_of(None, checkpoint), reference_logits(reference))
    assert checkpoint.config == config


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("mixtral", {"num_experts_per_tok": 6}, "only 5 experts"),
        ("mixtral", {"num_local_experts": 10**9}, "num_local_experts"),
        ("mixtral", {"num_local_experts": 4}, r"experts\.4\.w1"),
        ("qwen3", {"mlp_only_layers": "0"}, "mlp_only_layers"),
        ("qwen3", {"moe_intermediate_size": 12}, r"\[13, 24\]"),
        ("deepseek-lite", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek-lite", {"scoring_func": "sigmoid"}, "sigmoid"),
        ("deepseek-lite", {"topk_method": "noaux_tc"}, "noaux_tc"),
        ("deepseek-lite", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek-lite", {"hidden_act": "gelu"}, "gelu"),
        ("deepseek-lite", {"num_key_value_heads": 1}, "num_key_value_heads"),
        ("deepseek-lite", {"qk_rope_head_dim": 2**30}, "qk_rope_head_dim"),
        ("deepseek-lite", {"num_hidden_layers": 5000}, "num_hidden_layers"),
        ("deepseek-lite", {"rope_parameters": {"rope_type": "axial"}}, "axial"),
        ("deepseek-grouped", {"n_group": 3}, "must divide"),
        ("deepseek-grouped", {"topk_group": 5}, "only 4 groups"),
    ],
)
def test_settings_that_would_give_another_model_are_refused(saved, name, changes, named):
    checkpoint = shardload.open_checkpoint(saved[name][1])
    with pytest.raises(CheckpointError, match=named):
        shardload.from_pretrained(checkpoint.with_config({**checkpoint.config, **changes}))


def test_plan_counts_only_the_ranks_own_experts_and_sizes_up_to_their_number(saved, tmp_path):
    reference, folder, _ = saved["mixtral"]
    result = cli("plan", folder, "--tp", 3, "--expert-parallel", "--json")
    plan = json.loads(result.stdout)
    assert plan["tp_sizes"] == [1, 2, 3, 4, 5]
    _, second, third = (rank["bytes_read"] for rank in plan["ranks"])
    layers, width, hidden = 2, 41, reference.config.hidden_size
    assert second - third == layers * 3 * width * hidden * 4  # Two experts against one.


def test_generate_on_the_command_line(saved, tmp_path):
    reference, folder, _ = saved["deepseek-lite"]
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    first = int(reference_logits(reference)[-1].argmax())
    edit_json(tmp_path / "generation_config.json", eos_token_id=first)
    result = cli("generate", tmp_path, "--token-ids", ",".join(map(str, TOKENS)), "--json")
    assert json.loads(result.stdout)["token_ids"] == [first]


EXPERTS, HIDDEN, WIDTH = 5, 6, 7
GATE, UP, DOWN = torch.arange(3.0 * EXPERTS * HIDDEN * WIDTH).reshape(3, EXPERTS, WIDTH, HIDDEN)
DOWN = DOWN.transpose(1, 2).contiguous()
STACKED = {"gate_up_proj": torch.cat((GATE, UP), dim=1), "down_proj": DOWN}
SEPARATE = {
    f"{expert}.{part}_proj.weight": stack[expert].clone()
    for part, stack in {"gate": GATE, "up": UP, "down": DOWN}.items()
    for expert in range(EXPERTS)
}


def empty_layer(rank, size, whole):
    layer = ParallelExperts(
        EXPERTS, HIDDEN, WIDTH, expert_parallel=whole, group=ParallelGroup(rank, size)
    )
    for parameter in layer.parameters():
        parameter.fill_(torch.nan)
    return layer


def assert_holds_its_slices(layer, rank, size, whole):
    gate, up = (stack.tensor_split(size, 0 if whole else 1)[rank] for stack in (GATE, UP))
    assert torch.equal(layer.gate_up_proj, torch.cat((gate, up), dim=1))
    assert torch.equal(layer.down_proj, DOWN.tensor_split(size, 0 if whole else 2)[rank])


@pytest.mark.parametrize("tensors", [STACKED, SEPARATE], ids=["stacked", "separate"])
@pytest.mark.parametrize(("size", "whole"), [(3, False), (9, False), (3, True), (5, True)])
def test_a_rank_reads_exactly_its_slices(tmp_path, tensors, size, whole):
    save_file(tensors, tmp_path / "model.safetensors")
    for rank in range(size):
        layer = empty_layer(rank, size, whole)
        report = shardload.load_model(layer, tmp_path)
        assert_holds_its_slices(layer, rank, size, whole)
        assert report.bytes_read == layer.gate_up_proj.nbytes + layer.down_proj.nbytes


@pytest.mark.parametrize("whole", [False, True])
def test_the_loader_works_in_other_loading_loops(whole):
    stacked, separate = empty_layer(1, 2, whole), empty_layer(1, 2, whole)
    for name, parameter in stacked.named_parameters():
        parameter.weight_loader(parameter, STACKED[name])
    for name, parameter in separate.named_parameters():
        for part, shard_id in separate.checkpoint_parts(name).items():
            parameter.weight_loader(parameter, SEPARATE[part], shard_id)
    assert_holds_its_slices(stacked, 1, 2, whole)
    assert_holds_its_slices(separate, 1, 2, whole)
    with pytest.raises(CheckpointError, match="no shard"):
        parameter.weight_loader(parameter, DOWN[0], (EXPERTS, 2))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"4.up_proj.weight": None}, "'4.up_proj.weight' is missing"),
        ({"4.down_proj.weight": GATE[0].clone()}, "'4.down_proj.weight' has the shape"),
        ({"down_proj": DOWN}, "both stored"),
    ],
)
def test_a_fault_in_another_ranks_expert_is_refused(tmp_path, changes, named):
    tensors = {name: value for name, value in (SEPARATE | changes).items() if value is not None}
    save_file(tensors, tmp_path / "model.safetensors")
    layer = empty_layer(0, 2, whole=True)
    with pytest.raises(CheckpointError, match=named):
        shardload.load_model(layer, tmp_path)
    assert layer.down_proj.isnan().all()
