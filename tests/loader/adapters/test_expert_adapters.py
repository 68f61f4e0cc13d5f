"""LoRA on experts against peft, and ESFT against a model whose weights were changed in place."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardload
from adapter_support import adapted, edit_tensors, logits_of, saved, train
from shardload import Adapter, CheckpointError, ParallelGroup, mark_trainable
from support import TOKENS, assert_close, cli, edit_json, tiny_model

MODELS = {
    "mixtral": {"num_local_experts": 4},
    # Twice its width is the hidden size, so an expert's gate_up_proj is square.
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
    "deepseek_v2": {"hidden_size": 20, "num_attention_heads": 5, "num_key_value_heads": 5}
    | {"kv_lora_rank": 12, "q_lora_rank": None, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4}
    | {"v_head_dim": 7, "moe_intermediate_size": 11, "n_routed_experts": 5}
    | {"num_experts_per_tok": 3, "num_hidden_layers": 3, "first_k_dense_replace": 1},
}
EXPERTS = {"1": [4, 0], "2": [3]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By type: the model, its folder with a tensor for each expert, and its stacked folder."""
    result = {}
    for name, settings in MODELS.items():
        model = tiny_model(name, **settings)
        model.set_experts_implementation("eager")
        stacked = saved(model, tmp_path_factory.mktemp(name), save_original_format=False)
        result[name] = model, saved(model, tmp_path_factory.mktemp(name)), stacked
    return result


def our_logits(group, source, **options):
    model = shardload.from_pretrained(source, group=group, device="cpu", **options)
    # DeepSeek-V2 keeps the interface of transformers.
    return logits_of(model) if hasattr(model, "base_model") else model(torch.tensor(TOKENS))


def parameters(*names, **more):
    return {"target_modules": ["o_proj"], "target_parameters": list(names), **more}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
        ("mixtral", parameters("experts.down_proj", rank_pattern={"experts.down_proj": 2})),
        ("qwen3_moe", parameters("down_proj", "gate_up_proj", "gate.weight", use_rslora=True)),
        ("qwen3_moe", parameters("layers.1.mlp.experts.gate_up_proj")),
        ("deepseek_v2", parameters("mlp.experts.gate_up_proj", "mlp.experts.down_proj")),
    ],
)
def test_lora_on_stacked_parameters(name, options, models, tmp_path, ranks):
    model, *bases = models[name]
    expected = logits_of(train(model, tmp_path, **options))
    assert not [n for base in bases for n in adapted(base, tmp_path).notes if n.kind == "warning"]
    turned = name == "qwen3_moe"  # Over the models, each layout meets each split.
    for base, whole in zip(bases, (turned, not turned), strict=True):
        for ours in ranks.run(3, our_logits, base, adapters=[tmp_path], expert_parallel=whole):
            assert_close(ours, expected)


BY_EXPERT = {"lora_B_layout": "grouped_by_expert"}
UNSLOTH = {"auto_mapping": {"base_model_class": "MixtralForCausalLM", "unsloth_fixed": True}}


@pytest.mark.parametrize(
    ("regrouped", "stated"),
    [
        ((), {"lora_B_layout": "rank_major"}),
        (("experts.lora_B.weight", "experts.base_layer.lora_B.weight"), BY_EXPERT),
        (
            ("experts.lora_B.weight",),
            {"lora_B_layout": "rank_major"}
            | {"unsloth_fused_expert_lora": {"parameters": {"down_proj": BY_EXPERT}}},
        ),
    ],
)
def test_unsloths_two_orders_of_columns(regrouped, stated, models, tmp_path):
    model, *bases = models["mixtral"]
    expected = logits_of(train(model, tmp_path, **parameters("gate_up_proj", "down_proj")))

    def regroup(tensors):
        for key in [key for key in tensors if key.endswith(regrouped)]:
            tensors[key] = tensors[key].unflatten(1, (-1, 4)).transpose(1, 2).flatten(1)

    edit_tensors(tmp_path / "adapter_model.safetensors", regroup)
    edit_json(tmp_path / "adapter_config.json", **UNSLOTH)
    with pytest.raises(CheckpointError, match=r'from Unsloth.*add "lora_B_layout"'):
        adapted(bases[0], tmp_path)
    edit_json(tmp_path / "adapter_config.json", **stated)
    for base in bases:
        assert_close(our_logits(None, base, adapters=[tmp_path]), expected)


def test_a_layer_whose_experts_the_file_lacks_is_refused(models, tmp_path):
    model, *bases = models["mixtral"]
    train(model, tmp_path, **parameters("gate_up_proj", "down_proj"))
    edit_tensors(
        tmp_path / "adapter_model.safetensors",
        lambda tensors: {k: v for k, v in tensors.items() if "1.mlp.experts" not in k},
    )
    for base in bases:
        with pytest.raises(
            CheckpointError, match=r"promises a LoRA for 'model.layers.1.\w+.experts"
        ):
            our_logits(None, base, adapters=[tmp_path])


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text"])
def test_experts_that_are_stored_transposed(kind, tmp_path):
    model = tiny_model(kind, num_local_experts=3, num_experts_per_tok=2, intermediate_size=24)
    base = saved(model, tmp_path / "base")
    for index, names in enumerate([("gate_up_proj", "down_proj"), ("down_proj",)]):
        folder = tmp_path / str(index)
        expected = train(model, folder, **parameters(*names)).merge_and_unload().state_dict()
        for name, value in adapted(base, folder).items():
            assert_close(value.read(), expected[name])
    edit_json(folder / "adapter_config.json", peft_version=None)
    with pytest.raises(CheckpointError, match="square experts"):
        adapted(base, folder)


def test_a_lora_for_each_expert_fits_either_layout(models, tmp_path):
    model, *bases = models["mixtral"]
    weights, lora = load_file(bases[0] / "model.safetensors"), {}
    for module in ("0.block_sparse_moe.experts.1.w3", "1.block_sparse_moe.experts.3.w2"):
        weight = weights[f"model.layers.{module}.weight"]
        up, down = 0.3 * torch.randn(len(weight), 2), 0.3 * torch.randn(2, weight.shape[1])
        lora[f"base_model.model.model.layers.{module}.lora_A.weight"] = down
        lora[f"base_model.model.model.layers.{module}.lora_B.weight"] = up
        weight.copy_(weight + 1.5 * up @ down)
    save_file(lora, tmp_path / "lora.safetensors")
    expected = logits_after(model, bases[0], weights, tmp_path)
    for base in bases:
        adapter = Adapter(tmp_path / "lora.safetensors", alpha=3)
        assert_close(our_logits(None, base, adapters=[adapter]), expected)


def logits_after(model, base, changes, tmp_path):
    """transformers' logits for a copy of `base` in which some tensors are changed."""
    folder = shutil.copytree(base, tmp_path / "expected")
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(changes))
    logits = logits_of(type(model).from_pretrained(folder, experts_implementation="eager"))
    assert not logits.allclose(logits_of(model), atol=1e-3)
    return logits


def write_esft(base, folder, *, first_generation=False, **flags):
    """Returns the new tensors under the base's names."""
    chosen = tuple(f"model.layers.{n}.mlp.experts.{e}." for n in EXPERTS for e in EXPERTS[n])
    generator, new = torch.Generator().manual_seed(3), {}
    for name, value in load_file(base / "model.safetensors").items():
        if ".experts." in name:
            trained = name.startswith(chosen)
        else:
            trained = flags.get("shared_experts" if "shared" in name else "non_expert_modules")
        if trained and not (first_generation and name == "lm_head.weight"):
            new[name] = value + 0.1 * torch.randn(value.shape, generator=generator)
    folder.mkdir()
    keys = [(name.removeprefix("model.") if first_generation else name, name) for name in new]
    for index in range(2):
        shard = {key: new[name] for key, name in keys[index::2]}
        save_file(shard, folder / f"part-{index}.safetensors")
    (folder / "expert_cfg.json").write_text(json.dumps({"experts": EXPERTS, **flags}))
    return new


@pytest.mark.parametrize(
    ("flag", "first_generation"),
    [
        (None, False),
        ("shared_experts", True),
        *(("non_expert_modules", old) for old in (False, True)),
    ],
)
def test_esft_gives_the_logits_of_the_tuned_model(flag, first_generation, models, tmp_path, ranks):
    model, *bases = models["deepseek_v2"]
    esft = tmp_path / "esft"
    new = write_esft(
        bases[0], esft, first_generation=first_generation, **{flag: True} if flag else {}
    )
    expected = logits_after(model, bases[0], new, tmp_path)
    for base, whole in zip(bases, (first_generation, not first_generation), strict=True):
        assert_close(our_logits(None, base, adapters=[esft]), expected)
        for ours in ranks.run(3, our_logits, base, adapters=[esft], expert_parallel=whole):
            assert_close(ours, expected)


@pytest.mark.parametrize("layout", [1, 2])
def test_what_esft_replaces_is_never_read(layout, models, tmp_path):
    base, esft = models["deepseek_v2"][layout], tmp_path / "esft"
    new = write_esft(models["deepseek_v2"][1], esft, shared_experts=True)
    parts = [part for value in adapted(base, esft).values() for part in value.stored_parts()]
    from_base = sum(part.nbytes for part in parts if part.file.path.parent == base)
    whole = sum(value.nbytes for value in shardload.open_checkpoint(base).values())
    assert from_base == whole - sum(value.nbytes for value in new.values())
    report = shardload.from_pretrained(base, device="cpu", adapters=[esft]).load_report
    assert report.bytes_read == whole


def test_esft_as_training_leaves_it_and_merged(models, tmp_path):
    model, base, stacked = models["deepseek_v2"]
    esft = tmp_path / "esft"
    expected = logits_after(model, base, write_esft(base, esft), tmp_path)
    config = (esft / "expert_cfg.json").rename(tmp_path / "intent.json")
    with pytest.raises(CheckpointError, match=r"expert_cfg\.json beside them"):
        adapted(base, esft)
    for rank in range(2):
        (esft / f"last_checkpoint_ep{rank}").mkdir()
        (esft / f"part-{rank}.safetensors").rename(
            esft / f"last_checkpoint_ep{rank}/model.safetensors"
        )
    assert_close(our_logits(None, base, adapters=[Adapter(esft, config=config)]), expected)
    flags = ["--adapter", esft, "--lora-config", config, "--output", tmp_path / "out"]
    assert cli("merge", stacked, *flags).returncode == 0
    merged = type(model).from_pretrained(tmp_path / "out", experts_implementation="eager")
    assert_close(logits_of(merged), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"experts": {"1": [4, 0]}}, r"layers\.2\.mlp\.experts\.3\..* not among"),
        ({"experts": {**EXPERTS, "2": [3, 1]}}, r"experts\.1\.down_proj\.weight' is missing"),
        ({"experts": {**EXPERTS, "2": [3, 5]}}, "expert 5 of layer 2, which the model lacks"),
        ({"experts": {**EXPERTS, "0": [1]}}, "expert 1 of layer 0"),
        ({"shared_experts": True}, r"shared_experts\..* is missing"),
        ({"non_expert_modules": True}, r"mlp\.gate\.weight' is missing|lm_head.weight' is missing"),
        ({"experts": {"one": [1]}}, "a layer's index"),
        ({"experts": None}, "'experts' is missing"),
        ({"shared_experts": "no"}, "true or false"),
    ],
)
def test_esft_must_have_exactly_what_its_config_selects(changes, message, models, tmp_path):
    _, *bases = models["deepseek_v2"]
    write_esft(bases[0], tmp_path / "esft")
    edit_json(tmp_path / "esft/expert_cfg.json", **changes)
    for base in bases:
        with pytest.raises(CheckpointError, match=message):
            adapted(base, tmp_path / "esft")


def test_esft_takes_no_scale_no_other_shape_and_no_second_copy(models, tmp_path):
    _, base, stacked = models["deepseek_v2"]
    esft = tmp_path / "esft"
    write_esft(base, esft)
    with pytest.raises(CheckpointError, match="no scale"):
        adapted(base, f"{esft}:0.5")
    edit_tensors(esft / "part-0.safetensors", lambda t: {k: v[1:] for k, v in t.items()})
    with pytest.raises(CheckpointError, match="does not fit"):
        adapted(stacked, esft)
    shutil.copy(esft / "part-1.safetensors", esft / "copy.safetensors")
    with pytest.raises(CheckpointError, match="is in both"):
        adapted(base, esft)


def with_a_module_for_each_expert(base):
    root = torch.nn.Module()
    for name, value in load_file(base / "model.safetensors").items():
        module, (*path, last) = root, name.split(".")
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        module.register_parameter(last, torch.nn.Parameter(value))
    return root


@pytest.mark.parametrize("flags", [{}, {"shared_experts": True}, {"non_expert_modules": True}])
def test_exactly_the_adapters_parameters_become_trainable(flags, models, tmp_path):
    base = models["deepseek_v2"][1]
    new = write_esft(base, tmp_path / "esft", **flags)
    model = with_a_module_for_each_expert(base).requires_grad_(bool(flags))
    assert set(mark_trainable(model, tmp_path / "esft")) == new.keys()
    sum(parameter.sum() for parameter in model.parameters()).backward()
    assert {name for name, p in model.named_parameters() if p.grad is not None} == new.keys()


def test_models_that_cannot_train_single_experts_are_left_alone(models):
    stacked, base, _ = models["deepseek_v2"]
    sharded = shardload.from_pretrained(base, group=ParallelGroup(0, 2), device="cpu")
    for model, experts, message in [
        (copy.deepcopy(stacked), EXPERTS, "stacks all experts"),
        (sharded, EXPERTS, "sharded"),
        (with_a_module_for_each_expert(base), {"1": [9]}, "expert 9 of layer 1"),
    ]:
        before = [parameter.requires_grad for parameter in model.parameters()]
        with pytest.raises(CheckpointError, match=message):
            mark_trainable(model, {"experts": experts})
        assert [parameter.requires_grad for parameter in model.parameters()] == before
