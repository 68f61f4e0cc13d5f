"""What is derived for a kind of tensor must be what each tensor would have given on its own."""

import json
import random
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load, load_file, save, save_file
from torch import nn

import shardload
from fake_cuda import FakeCuda
from packed_models import LINEAR_FORMATS, random_weight, save_tensors
from shardload import CheckpointError, ParallelGroup
from shardload.loader.core.files import InMemory
from shardload.loader.formats import safetensors
from shardload.loader.plan import conversions, declarations
from shardload.loader.plan.entries import StateEntry
from shardload.loader.plan.regions import plannable
from shardload.loader.quant.recipe import Dequantize
from shardload.loader.quant.scaled import Scaled
from shardload.parallel.experts import ParallelExperts
from support import tiny_model

HIDDEN, BLOCK = 8, 4
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}}


class Mirrored(ParallelExperts):
    """A loader that treats each expert in its own way."""

    @plannable
    def weight_loader(self, param, loaded_weight, shard_id):
        expert, part = shard_id
        super().weight_loader(param, loaded_weight, (self.num_experts - 1 - expert, part))


def holding(layers):
    return nn.ModuleDict({f"expert_{index}": layer for index, layer in enumerate(layers)})


def random_layers(seed):
    rng, size = random.Random(seed), 1 + seed % 3
    group, layers = ParallelGroup(rng.randrange(size), size), nn.ModuleList()
    for _ in range(3):
        layer = rng.choice([ParallelExperts, ParallelExperts, Mirrored])(
            rng.choice([3, 12]),
            HIDDEN,
            rng.choice([8, 12]),
            expert_parallel=rng.random() < 0.5,
            group=group,
            dtype=rng.choice([torch.float32, torch.bfloat16]),
        )
        for parameter in layer.parameters():
            parameter.fill_(-7)
        layers.append(layer)
    return holding(layers)


def parts_of(layers):
    for index, layer in layers.items():
        for attribute, parameter in layer.named_parameters():
            for part, shard_id in layer.checkpoint_parts(attribute).items():
                shape = (layer.intermediate_size, HIDDEN)[:: -1 if "down" in part else 1]
                yield f"{index}.{part}", shape, (layer, parameter, shard_id)


def random_experts(layers, rng):
    """What is stored, and what it means. Most are alike, and a few are of any other kind."""
    torch.manual_seed(rng.getrandbits(32))
    stored, meant, kinds = {}, {}, [torch.float32, torch.bfloat16, torch.float16, "fp8"]
    usual, odds = rng.choice([*kinds, "fp8"]), rng.choice([0, 0.02, 0.2])
    for name, shape, _ in parts_of(layers):
        kind = rng.choice(kinds) if rng.random() < odds else usual
        stored[name] = torch.randn(shape).to(torch.float8_e4m3fn if kind == "fp8" else kind)
        meant[name] = stored[name].float()
        if kind == "fp8":
            scale = stored[f"{name}_scale_inv"] = torch.rand([n // BLOCK for n in shape]) + 1
            meant[name] *= scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return stored, meant


def write(folder, stored, rng):
    names, owners = rng.sample(sorted(stored), len(stored)), {}
    for number in range(3):
        save_file({n: stored[n] for n in names[number::3]}, folder / f"{number}.safetensors")
        owners |= dict.fromkeys(names[number::3], f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": owners}))
    is_quantized = any(name.endswith("_inv") for name in stored)
    (folder / "config.json").write_text(json.dumps(FP8 if is_quantized else {}))
    return folder


def write_lora(folder, modules, shapes):
    """Returns the change to each weight. Its numbers are exact in every dtype."""
    tensors, changes = {}, {}
    for module, (rows, columns) in zip(modules, shapes, strict=True):
        down, up = torch.randint(-2, 3, (1, columns)) / 2, torch.randint(-2, 3, (rows, 1)) / 2
        tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
        changes[f"{module}.weight"] = up @ down
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return changes


@pytest.mark.parametrize("seed", range(40))
def test_a_load_gives_what_a_call_for_each_tensor_gives(tmp_path, seed):
    rng, ours, theirs = random.Random(seed), random_layers(seed), random_layers(seed)
    stored, meant = random_experts(ours, rng)
    missing, adapted = rng.sample(sorted(meant), 2)
    missing, adapters = [missing] * rng.randrange(2), [tmp_path / "lora"] * rng.randrange(2)
    for name in missing:
        stored.pop(f"{name}_scale_inv", None)
        del stored[name], meant[name]
    for folder in adapters:
        module = adapted.removesuffix(".weight")
        meant[adapted] = (
            meant[adapted] + write_lora(folder, [module], [meant[adapted].shape])[adapted]
        )
    for name, _, (layer, parameter, shard_id) in parts_of(theirs):
        if name in meant:
            layer.weight_loader(parameter, meant[name], shard_id)

    write(tmp_path, stored, rng)
    with FakeCuda() if seed % 4 == 0 else nullcontext():
        shardload.load_model(ours, tmp_path, adapters=adapters, allow_missing=missing)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    for parameter in ours.parameters():
        parameter[parameter != -7] = 0
    in_memory = not adapters and len(stored) == len(meant)
    source = rng.choice([stored, iter(stored.items())]) if in_memory else tmp_path
    shardload.reload(ours, source, adapters=adapters, force=True)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("fault", ["shape", "all shapes", "dtype", "missing", "extra", "NaN"])
@pytest.mark.parametrize("by_expert", [False, True])
def test_a_fault_among_alike_experts_is_refused_by_name(tmp_path, fault, by_expert):
    group = ParallelGroup(1, 2)
    layers = holding(
        ParallelExperts(12, HIDDEN, 8, expert_parallel=by_expert, group=group) for _ in range(2)
    )
    stored, name = (
        {n: torch.ones(shape) for n, shape, _ in parts_of(layers)},
        "expert_1.7.up_proj.weight",
    )
    if fault == "missing":
        del stored[name]
    elif fault == "extra":
        stored[name := "expert_1.12.up_proj.weight"] = torch.ones(8, HIDDEN)
    elif fault == "all shapes":
        stored |= {f"expert_1.{n}.up_proj.weight": torch.ones(9, HIDDEN) for n in (6, 7, 8)}
    else:
        faults = {"shape": torch.ones(9, HIDDEN), "dtype": stored[name].int()}
        stored[name] = faults.get(fault, stored[name] * torch.nan)
    with pytest.raises(CheckpointError, match=f"'{name}'") as refusal:
        shardload.load_model(layers, write(tmp_path, stored, random.Random(0)))
    assert str(refusal.value).count("  - ") == (3 if fault == "all shapes" else 1)


@pytest.mark.parametrize("fault", ["no scale", "another grid", "a zero point", "NaN"])
def test_one_expert_that_is_quantized_in_another_way_is_seen(tmp_path, fault):
    layers, stored = holding([ParallelExperts(6, HIDDEN, 8)]), {}
    for name, shape, _ in parts_of(layers):
        stored |= {name: torch.ones(shape).to(torch.float8_e4m3fn)}
        stored |= {f"{name}_scale_inv": torch.ones(2, 2)}
    name = "expert_0.5.up_proj.weight"
    if fault == "no scale":
        del stored[f"{name}_scale_inv"]
    elif fault == "NaN":
        stored[f"{name}_scale_inv"][1, 0] = torch.nan
    else:
        stored[name + ("_scale_inv" if fault == "another grid" else "_zero_point")] = torch.ones(3)
    with pytest.raises(CheckpointError, match=f"(?s)(its quantization_config|damaged).*'{name}"):
        shardload.load_model(layers, write(tmp_path, stored, random.Random(0)))


@pytest.mark.parametrize("scheme", LINEAR_FORMATS)
def test_a_stack_in_any_scheme_has_the_values_of_its_members(tmp_path, scheme):
    def built(**options):
        return holding([ParallelExperts(3, 128, 256, group=ParallelGroup(0, 2), **options)])

    stored, meant = {}, {}
    for seed, (name, _, (_, _, (_, part))) in enumerate(parts_of(built())):
        parts, meant[name] = random_weight(scheme, *(256, 128)[:: -1 if part == 2 else 1], seed)
        stored |= {f"{name.removesuffix('weight')}{end}": each for end, each in parts.items()}
    save_tensors(tmp_path, stored, {"quantization_config": LINEAR_FORMATS[scheme][0]})
    for by_expert in (False, True):
        ours, theirs = built(expert_parallel=by_expert), built(expert_parallel=by_expert)
        for name, _, (layer, parameter, shard_id) in parts_of(theirs):
            layer.weight_loader(parameter, meant[name], shard_id)
        shardload.load_model(ours, tmp_path)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_the_report_names_each_cast_expert_of_the_rank(tmp_path):
    layer = ParallelExperts(6, HIDDEN, 8, expert_parallel=True, group=ParallelGroup(1, 2))
    stored = {n: torch.ones(shape).half() for n, shape, _ in parts_of(holding([layer]))}
    report = shardload.load_model(holding([layer]), write(tmp_path, stored, random.Random(0)))
    assert report.cast.keys() == {name for name in stored if name.split(".")[1] in "345"}


def expert_model(folder, kind, experts, quantized=False):
    sizes = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    model = tiny_model(kind, num_experts=experts, num_experts_per_tok=2, **sizes)
    model.save_pretrained(folder)
    if quantized:
        stored = load_file(folder / "model.safetensors")
        for name in [name for name in stored if ".experts." in name]:
            stored[f"{name}_scale_inv"] = torch.ones([-(-n // BLOCK) for n in stored[name].shape])
            stored[name] = stored[name].to(torch.float8_e4m3fn)
        save_file(stored, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | FP8))
    return model


@pytest.fixture
def calls(monkeypatch):
    """Of the code that costs most for a tensor."""
    from transformers.core_model_loading import WeightTransform

    counted = []

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: counted.append(name) or original(*a))

    count(StateEntry, "plan")
    count(Scaled, "decode")
    count(WeightTransform, "rename_source_key")
    count(conversions, "traced")
    count(Dequantize, "formula")
    return counted


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen2_moe"])
def test_further_experts_cost_no_call(tmp_path, calls, kind):
    counts = []
    for experts in (11, 40):
        expert_model(tmp_path / str(experts), kind, experts, quantized=True)
        calls.clear()
        shardload.from_pretrained(tmp_path / str(experts), device="cpu")
        counts.append(sorted(calls))
    assert counts[0] == counts[1] and {"plan", "decode"} <= set(counts[0])


def test_a_swap_does_not_convert_the_base_again(tmp_path, calls):
    weight = expert_model(tmp_path, "qwen2_moe", 4).model.layers[0].self_attn.o_proj.weight
    module = "model.layers.0.self_attn.o_proj"
    changes = [write_lora(tmp_path / name, [module], [weight.shape]) for name in "ab"]
    model = shardload.from_pretrained(tmp_path, device="cpu", adapters=[tmp_path / "a"])
    calls.clear()
    shardload.reload(model, tmp_path, adapters=[tmp_path / "b"])
    expected = weight + changes[1][f"{module}.weight"]
    torch.testing.assert_close(model.get_submodule(module).weight, expected)
    shardload.reload(model, tmp_path)
    assert torch.equal(model.get_submodule(module).weight, weight)
    assert set(calls) == {"plan"} and len(calls) == 4


@pytest.mark.parametrize("seed", range(4))
def test_transformers_experts_of_several_kinds_keep_their_places(tmp_path, seed):
    rng, reference = random.Random(seed), expert_model(tmp_path, "qwen2_moe", 12)
    stored = load_file(tmp_path / "model.safetensors")
    for name in rng.sample(sorted(name for name in stored if ".experts." in name), 9):
        stored[name] = stored[name].to(rng.choice([torch.bfloat16, torch.float16]))
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    whole = type(reference).from_pretrained(tmp_path, dtype=torch.float32)
    options = {"group": ParallelGroup(seed % 2, 2), "expert_parallel": seed > 1}
    model = shardload.from_pretrained(tmp_path, device="cpu", **options)
    for ours, theirs in zip(model.model.layers, whole.model.layers, strict=True):
        for name, parameter in ours.mlp.experts.named_parameters():
            expected = torch.empty_like(parameter)
            ours.mlp.experts.cuts[name].load(expected, theirs.mlp.experts.get_parameter(name))
            assert torch.equal(parameter, expected)


def test_a_rule_for_one_expert_is_followed(tmp_path, monkeypatch):
    from transformers.core_model_loading import WeightRenaming

    expert_model(tmp_path, "qwen2_moe", 8)
    usual = declarations.transforms_of

    def with_rule(model, **options):
        renamings, converters = usual(model, **options)
        return [WeightRenaming(r"experts\.5\.", "elsewhere."), *renamings], converters

    monkeypatch.setattr(declarations, "transforms_of", with_rule)
    with pytest.raises(CheckpointError, match=r"experts\.5\.gate_proj\.weight' is missing"):
        shardload.from_pretrained(tmp_path, device="cpu")


def test_the_scanner_reads_a_header_as_the_parser_does(monkeypatch):
    tensors = {f"é.{n}": torch.full((2, n % 2 + 1), n, dtype=torch.uint8) for n in range(6)}
    whole = save(tensors, {"note": 'a "}" \\'})
    end = 8 + int.from_bytes(whole[:8], "little")
    header, rng, scan = whole[8:end], random.Random(0), safetensors._engine.scan_header
    words = [b"", b" ", b"\n", b'"', b"\\", b"{", b"}", b",", b"0", b"1", b"-", b".0", b"\xff"]
    words += [b',"data_offsets":[0,2]', b'"x":{},', b'"__metadata__":{},', b"9" * 19]

    def outcome(data, scanner):
        monkeypatch.setattr(safetensors._engine, "scan_header", scanner)
        try:
            found, metadata = safetensors.read_header(InMemory("a", memoryview(data)))
        except CheckpointError as error:
            return str(error)
        return metadata, [(n, v.offset, v.shape, v.element) for n, v in found.items()]

    assert scan(header, 0) and load(whole).keys() == dict.fromkeys(scan(header, 0)[0]).keys()
    loaded = 0
    for _ in range(3000):
        at = rng.randrange(1, len(header))
        text = header[:at] + rng.choice(words) + header[at + rng.randrange(2) :]
        data = len(text).to_bytes(8, "little") + text + whole[end:]
        result = outcome(data, scan)
        assert result == outcome(data, lambda *_: None), text
        loaded += not isinstance(result, str)
    assert 100 < loaded < 2900
