"""Expert models, whose cost is in the number of their tensors rather than in their bytes."""

import inspect
import json
import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

import shardload
from benchmarks import checkpoints
from benchmarks.case import Case, Contender, Files, Target
from benchmarks.cases.commands import command_line, python
from benchmarks.cases.common import WITH_TRANSFORMERS, ours, timed
from benchmarks.cases.reloading import in_memory, reload
from benchmarks.checkpoints import Config
from benchmarks.run import Run

_BLOCK, _TENSORS_IN_A_FILE = 128, 500
_BYTES = {"BF16": 2, "F32": 4, "F8_E4M3": 1}


def as_deepseek(config: Config) -> Config:
    """DeepSeek-V3, with the sizes of this Qwen3-MoE."""
    own = {key: value for key, value in config.items() if key not in ("num_experts", "head_dim")}
    latent = {"q_lora_rank": 256, "kv_lora_rank": 128, "v_head_dim": config["head_dim"]}
    latent |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
    return (latent | {"first_k_dense_replace": 0} | own) | {
        "model_type": "deepseek_v3",
        "architectures": ["DeepseekV3ForCausalLM"],
        "num_key_value_heads": config["num_attention_heads"],
        "n_routed_experts": config["num_experts"],
    }


def deepseek_shapes(config: Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    query, latent, value = config["q_lora_rank"], config["kv_lora_rank"], config["v_head_dim"]
    plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    attention = {
        "q_a_proj": (query, hidden),
        "q_a_layernorm": (query,),
        "q_b_proj": (heads * (plain + rotary), query),
        "kv_a_proj_with_mqa": (latent + rotary, hidden),
        "kv_a_layernorm": (latent,),
        "kv_b_proj": (heads * (plain + value), latent),
        "o_proj": (hidden, heads * value),
    }
    yield "model.embed_tokens.weight", (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield f"{layer}.input_layernorm.weight", (hidden,)
        yield f"{layer}.post_attention_layernorm.weight", (hidden,)
        yield from ((f"{layer}.self_attn.{n}.weight", shape) for n, shape in attention.items())
        mlps, width = [f"{layer}.mlp"], config["intermediate_size"]
        if index >= config["first_k_dense_replace"]:
            experts, width = config["n_routed_experts"], config["moe_intermediate_size"]
            yield f"{layer}.mlp.gate.weight", (experts, hidden)
            yield f"{layer}.mlp.gate.e_score_correction_bias", (experts,)
            mlps = [f"{layer}.mlp.experts.{expert}" for expert in range(experts)]
            mlps.append(f"{layer}.mlp.shared_experts")
        for mlp in mlps:
            yield f"{mlp}.gate_proj.weight", (width, hidden)
            yield f"{mlp}.up_proj.weight", (width, hidden)
            yield f"{mlp}.down_proj.weight", (hidden, width)
    yield "model.norm.weight", (hidden,)
    yield "lm_head.weight", (config["vocab_size"], hidden)


def write_deepseek(folder: Path, config: Config) -> None:
    config, generator = as_deepseek(config), torch.Generator().manual_seed(0)
    tensors = {n: checkpoints.random_weight(s, generator) for n, s in deepseek_shapes(config)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def stored(config: Config, deepseek: bool) -> list[tuple[str, str, tuple[int, ...]]]:
    """The name, dtype and shape of each tensor."""
    config = as_deepseek(config) if deepseek else config
    entries: list[tuple[str, str, tuple[int, ...]]] = []
    for name, shape in (deepseek_shapes if deepseek else checkpoints.tensor_shapes)(config):
        if "quantization_config" in config and "_proj" in name:
            grid = tuple(-(-size // _BLOCK) for size in shape)
            entries += (name, "F8_E4M3", shape), (f"{name}_scale_inv", "F32", grid)
        else:
            entries.append((name, "BF16", shape))
    return entries


def write_sparse(folder: Path, config: Config, deepseek: bool = False) -> None:
    """Only the headers take room."""
    entries, weight_map = stored(config, deepseek), {}
    config = as_deepseek(config) if deepseek else config
    for first in range(0, len(entries), _TENSORS_IN_A_FILE):
        file, header, end = f"part-{first}.safetensors", {}, 0
        for name, dtype, shape in entries[first : first + _TENSORS_IN_A_FILE]:
            offsets = [end, end := end + _BYTES[dtype] * math.prod(shape)]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
            weight_map[name] = file
        text = json.dumps(header, separators=(",", ":")).encode()
        with open(folder / file, "wb") as output:
            output.write(len(text).to_bytes(8, "little") + text)
            output.truncate(8 + len(text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))


def write_small_lora(folder: Path, config: Config, seed: int) -> None:
    """For two matrices that both architectures have."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    inputs = config["num_attention_heads"] * config["head_dim"]
    for layer in range(2):
        module = f"base_model.model.model.layers.{layer}.self_attn.o_proj"
        for factor, shape in (("A", (8, inputs)), ("B", (config["hidden_size"], 8))):
            tensors[f"{module}.lora_{factor}.weight"] = checkpoints.random_weight(shape, generator)
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["o_proj"]}
    settings["layers_to_transform"] = [0, 1]
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def parse_headers(folder: Path) -> None:
    index = json.loads((folder / "model.safetensors.index.json").read_bytes())
    for name in set(index["weight_map"].values()):
        with open(folder / name, "rb") as file:
            json.loads(file.read(int.from_bytes(file.read(8), "little")))


_PLAN = ("--tp=8", "--rank=0")
_WIDE = {"hidden_size": 4096, "moe_intermediate_size": 1280, "num_experts": 512}


def growth(name: str, config: Config, depths: Sequence[int], deepseek: bool = False) -> Case:
    """The first of `depths` gives about 500,000 tensors."""
    contenders, host = [], WITH_TRANSFORMERS if deepseek else None
    plan = timed(lambda run: command_line("plan", run.source, *_PLAN))
    parse = timed(lambda run: parse_headers(run.source))
    for layers in depths:
        sized = checkpoints.EXPERTS | _WIDE | config | {"num_hidden_layers": layers}
        bare, one = (len(stored(sized | {"num_hidden_layers": n}, deepseek)) for n in (0, 1))
        count = f"{bare + layers * (one - bare):,} tensors"
        # Not kept, because a backup tool would not know that they are empty.
        write = partial(write_sparse, deepseek=deepseek)
        sparse = Files(f"sparse-{deepseek}", sized, write, keep=False)
        contenders += [
            Contender(f"plan of {count}", plan, source=sparse, host=host),
            Contender(f"JSON of {count}", parse, source=sparse, host=host),
        ]
    largest, parsing = (contender.name for contender in contenders[:2])
    targets = [
        Target(parsing, at_most=3, contender=largest),
        Target(None, at_most=500e6, contender=largest, figure="extra_bytes"),
    ]
    source = contenders[0].source
    return Case(f"plan, {name}", source, contenders, targets, state="as it is", spare=None)


_REAL = checkpoints.EXPERTS | checkpoints.FP8 | {"vocab_size": 129280, "hidden_size": 7168}
_REAL |= {"intermediate_size": 18432, "moe_intermediate_size": 2048, "num_experts": 256}
_REAL |= {"num_hidden_layers": 61, "first_k_dense_replace": 3, "num_attention_heads": 128}
_REAL |= {"q_lora_rank": 1536, "kv_lora_rank": 512, "v_head_dim": 128}
_REAL |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
REAL = Files("sparse-deepseek", _REAL, partial(write_sparse, deepseek=True), keep=False)
"""The headers of DeepSeek-V3, without its layer for predicting further tokens."""
_IMPORT_AND_PARSE = f"""
import json, sys, torch
from pathlib import Path
{inspect.getsource(parse_headers)}
parse_headers(Path(sys.argv[1]))
"""
TORCH_AND_JSON = python("import torch, JSON", "-c", _IMPORT_AND_PARSE, "SOURCE")

_SMALL = checkpoints.EXPERTS | {"vocab_size": 4096, "hidden_size": 512, "head_dim": 32}
_SMALL |= {"num_attention_heads": 16, "moe_intermediate_size": 256, "num_experts": 96}
_SMALL |= {"num_hidden_layers": 13}
"""1.0 GB, with 3,744 matrices of experts."""
PLAIN = Files("dense", checkpoints.DENSE | {"num_hidden_layers": 6})
QWEN, DEEPSEEK = Files("experts", _SMALL), Files("deepseek", _SMALL, write_deepseek)
_MANY = _SMALL | {"moe_intermediate_size": 16, "num_experts": 240}
"""9,500 tensors."""

DENSE, DECODER, GENERAL = "a dense model", "our decoder", "general path"


def whole_dense(run: Run) -> None:
    with run.timed():
        shardload.from_pretrained(run.source, device=run.options.device)


def loads(size: int, decoder: float, general: float) -> Case:
    """The reference is the whole dense model, whatever the `size`."""
    contenders = [
        Contender(DENSE, whole_dense, source=PLAIN),
        ours(DECODER, checked=False),
        ours(GENERAL, source=DEEPSEEK, host=WITH_TRANSFORMERS, checked=False),
    ]
    targets = [Target(DENSE, decoder, contender=DECODER), Target(DENSE, general, contender=GENERAL)]
    if size == 1:
        each = partial(reload, source=lambda run: in_memory(run).items())
        contenders.append(Contender("reload from an iterable", each))
        targets.append(Target(DENSE, 2.5, contender=contenders[-1].name))
    name = f"many_tensors, one rank of TP {size}"
    # The dense model needs as much memory whatever the size.
    return Case(name, QWEN, contenders, targets, size=size, spare=1.25 - 1 / size)


LORAS = [Files(f"small-lora-{n}", _MANY, partial(write_small_lora, seed=n)) for n in (1, 2)]
_MANY_DEEPSEEK = Files("deepseek", _MANY, write_deepseek)

CASES = [
    growth("one rank of TP 8", {}, (324, 70, 32, 7, 3)),
    growth(GENERAL, {}, (323, 32, 3), deepseek=True),
    growth(f"{GENERAL}, block FP8", checkpoints.FP8, (162, 16, 2), deepseek=True),
    Case(
        "plan, the command on DeepSeek-V3",
        REAL,
        [python("shardload plan", "-m", "shardload", "plan", "SOURCE", *_PLAN), TORCH_AND_JSON],
        [Target(TORCH_AND_JSON.name, at_most=2.5, contender="shardload plan")],
        state="as it is",
        spare=None,
        warm_up=False,
    ),
    loads(1, decoder=1.3, general=1.5),
    loads(8, decoder=0.4, general=0.6),
    Case(
        "many_tensors, swapping a LoRA on two matrices",
        Files("experts", _MANY),
        [
            Contender(DECODER, reload, others=LORAS),
            Contender(GENERAL, reload, source=_MANY_DEEPSEEK, others=LORAS, host=WITH_TRANSFORMERS),
        ],
        [Target(DECODER, at_most=3, contender=GENERAL)],
    ),
]
