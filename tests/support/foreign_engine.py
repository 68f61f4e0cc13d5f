"""The weights of a Qwen2, held in the style of nano-vllm. It knows nothing of shardload."""

import torch
from torch import nn


class Sharded(nn.Module):
    """A weight whose dimension `tp_dim` is split evenly."""

    def __init__(self, rows, columns, tp_dim, tp_rank, tp_size, bias=False):
        super().__init__()
        self.tp_dim, self.tp_rank, self.tp_size = tp_dim, tp_rank, tp_size
        shape = [rows, columns]
        shape[tp_dim] //= tp_size
        self.weight = nn.Parameter(torch.full(shape, torch.nan))
        self.bias = nn.Parameter(torch.full(shape[:1], torch.nan)) if bias else None
        for parameter in self.parameters():
            parameter.weight_loader = self.weight_loader

    def weight_loader(self, param, loaded_weight):
        length = param.size(self.tp_dim)
        param.data.copy_(loaded_weight.narrow(self.tp_dim, self.tp_rank * length, length))


class Fused(Sharded):
    def __init__(self, parts, columns, tp_rank, tp_size, bias=False):
        super().__init__(sum(parts.values()), columns, 0, tp_rank, tp_size, bias)
        self.parts = parts

    def weight_loader(self, param, loaded_weight, loaded_shard_id):
        places = param.data.split([rows // self.tp_size for rows in self.parts.values()])
        place = places[list(self.parts).index(loaded_shard_id)]
        place.copy_(loaded_weight.chunk(self.tp_size)[self.tp_rank])


def _layer(config, *tp):
    hidden, width = config.hidden_size, config.intermediate_size
    query = config.num_attention_heads * config.head_dim
    key = config.num_key_value_heads * config.head_dim
    attention = {
        "qkv_proj": Fused({"q": query, "k": key, "v": key}, hidden, *tp, bias=True),
        "o_proj": Sharded(hidden, query, 1, *tp),
    }
    mlp = {
        "gate_up_proj": Fused({0: width, 1: width}, hidden, *tp),
        "down_proj": Sharded(hidden, width, 1, *tp),
    }
    return nn.ModuleDict(
        {
            "self_attn": nn.ModuleDict(attention),
            "mlp": nn.ModuleDict(mlp),
            "input_layernorm": nn.RMSNorm(hidden),
            "post_attention_layernorm": nn.RMSNorm(hidden),
        }
    )


class Engine(nn.Module):
    packed_modules_mapping = {  # noqa: RUF012
        "q_proj": ("qkv_proj", "q"),
        "k_proj": ("qkv_proj", "k"),
        "v_proj": ("qkv_proj", "v"),
        "gate_proj": ("gate_up_proj", 0),
        "up_proj": ("gate_up_proj", 1),
    }

    def __init__(self, config, tp_rank=0, tp_size=1):
        super().__init__()
        tp, table = (tp_rank, tp_size), (config.vocab_size, config.hidden_size, 0)
        layers = nn.ModuleList(_layer(config, *tp) for _ in range(config.num_hidden_layers))
        norm = nn.RMSNorm(config.hidden_size)
        self.model = nn.ModuleDict(
            {"embed_tokens": Sharded(*table, *tp), "layers": layers, "norm": norm}
        )
        self.lm_head = Sharded(*table, *tp)
        if config.tie_word_embeddings:
            self.lm_head.weight.data = self.model.embed_tokens.weight.data


def expected_shard(weights, tp_rank, tp_size):
    """What an engine's rank must hold of transformers' state dict, by plain slicing."""
    fused = {"q_proj": ("qkv_proj", "q", "k", "v"), "gate_proj": ("gate_up_proj", "gate", "up")}
    expected = {}
    for name, tensor in weights.items():
        leaf = name.split(".")[-2]
        if leaf in fused:
            whole, *parts = fused[leaf]
            tensors = (weights[name.replace(leaf, f"{part}_proj")] for part in parts)
            slices = [tensor.chunk(tp_size)[tp_rank] for tensor in tensors]
            expected[name.replace(leaf, whole)] = torch.cat(slices)
        elif "norm" in leaf:
            expected[name] = tensor
        elif leaf not in ("k_proj", "v_proj", "up_proj"):
            expected[name] = tensor.chunk(tp_size, int(leaf in ("o_proj", "down_proj")))[tp_rank]
    return expected
