"""Each family's tensors, under the names that its makers publish. No library's model is asked.

A function yields rows of a name, a scheme and a shape. A range or a list in a name stands for each
of its items. Where the scheme is for linear layers, the name is the module's.
"""

import itertools
from types import SimpleNamespace

from storage_schemes import BF16, DEEPSEEK_FP4, F32, I64, LINEAR, fp8


def join(*parts):
    choices = (map(str, part) if isinstance(part, range | list) else [str(part)] for part in parts)
    return [".".join(filter(None, names)) for names in itertools.product(*choices)]


def under(prefixes, rows):
    for names, scheme, shape in rows:
        yield join(prefixes, names), scheme, shape


def sizes(config, part=None):
    return SimpleNamespace(**(config[part] if part else config))


def norms(names, size, scheme=BF16):
    yield join(names, "weight"), scheme, (size,)


def layer_norms(names, size):
    yield join(names, ["weight", "bias"]), BF16, (size,)


def biased(names, outputs, inputs, scheme=LINEAR):
    yield names, scheme, (outputs, inputs)
    yield join(names, "bias"), BF16, (outputs,)


def mlp(prefixes, hidden, width, scheme, names=("gate_proj", "up_proj", "down_proj")):
    yield join(prefixes, [*names[:2]]), scheme, (width, hidden)
    yield join(prefixes, names[2]), scheme, (hidden, width)


W123 = ("w1", "w3", "w2")
BLOCK_NORMS = ["input_layernorm", "post_attention_layernorm"]


def tables(c, trunk="model", head="lm_head", norm=BF16):
    yield (
        [*join(trunk, "embed_tokens"), *[head] * bool(head)],
        LINEAR,
        (c.vocab_size, c.hidden_size),
    )
    yield from norms(join(trunk, "norm"), c.hidden_size, norm)


def attention(layers, c, scheme, biases=(), head_norm=False, queries=1):
    own, size = join(layers, "self_attn"), c.head_dim
    heads = {"q": queries * c.num_attention_heads, **dict.fromkeys("kv", c.num_key_value_heads)}
    shapes = {name: (count * size, c.hidden_size) for name, count in heads.items()}
    for name, shape in (shapes | {"o": (c.hidden_size, c.num_attention_heads * size)}).items():
        yield join(own, f"{name}_proj"), scheme, shape
        yield join(own, f"{name}_proj", ["bias"] * (name in biases)), BF16, shape[:1]
    yield from norms(join(own, ["q_norm", "k_norm"] * head_norm), size)


def dense(config, scheme=LINEAR, **options):
    c = sizes({"head_dim": config["hidden_size"] // config["num_attention_heads"]} | config)
    layers = join("model.layers", range(c.num_hidden_layers))
    yield from tables(c)
    yield from norms(join(layers, BLOCK_NORMS), c.hidden_size)
    is_fbgemm = config.get("quantization_config", {}).get("quant_method") == "fbgemm_fp8"
    yield from attention(layers, c, LINEAR if is_fbgemm else scheme, **options)
    if experts := config.get("num_local_experts"):
        moe = join(layers, "block_sparse_moe")
        yield join(moe, "gate"), LINEAR, (experts, c.hidden_size)
        each = join(moe, "experts", range(experts))
        yield from mlp(each, c.hidden_size, c.intermediate_size, scheme, W123)
        return
    ends = [layers[0], layers[-1]] * is_fbgemm  # Meta quantized only the inner layers' MLPs.
    inner = [layer for layer in layers if layer not in ends]
    for some, own in ((ends, LINEAR), (inner, scheme)):
        yield from mlp(join(some, "mlp"), c.hidden_size, c.intermediate_size, own)


def consolidated(params):
    c = sizes(params)
    layers, width = join("layers", range(c.n_layers)), c.n_heads * c.head_dim
    yield ["tok_embeddings", "output"], LINEAR, (c.vocab_size, c.dim)
    yield from norms(["norm", *join(layers, ["attention_norm", "ffn_norm"])], c.dim)
    yield join(layers, "attention.wq"), LINEAR, (width, c.dim)
    yield join(layers, "attention", ["wk", "wv"]), LINEAR, (c.n_kv_heads * c.head_dim, c.dim)
    yield join(layers, "attention.wo"), LINEAR, (c.dim, width)
    yield from mlp(join(layers, "feed_forward"), c.dim, c.hidden_dim, LINEAR, W123)


def latent_attention(layers, c, scheme, norm=BF16):
    own, heads, hidden = join(layers, "self_attn"), c.num_attention_heads, c.hidden_size
    queries = heads * (c.qk_nope_head_dim + c.qk_rope_head_dim)
    if c.q_lora_rank:
        yield join(own, "q_a_proj"), scheme, (c.q_lora_rank, hidden)
        yield join(own, "q_b_proj"), scheme, (queries, c.q_lora_rank)
        yield from norms(join(own, "q_a_layernorm"), c.q_lora_rank, norm)
    else:
        yield join(own, "q_proj"), scheme, (queries, hidden)
    yield join(own, "kv_a_proj_with_mqa"), scheme, (c.kv_lora_rank + c.qk_rope_head_dim, hidden)
    yield from norms(join(own, "kv_a_layernorm"), c.kv_lora_rank, norm)
    yield (
        join(own, "kv_b_proj"),
        scheme,
        (heads * (c.qk_nope_head_dim + c.v_head_dim), c.kv_lora_rank),
    )
    yield join(own, "o_proj"), scheme, (hidden, heads * c.v_head_dim)


def deepseek_like(
    config, scheme, experts=None, attending=None, norm=BF16, own_tables=(LINEAR,) * 2
):
    """DeepSeek-V3, Kimi K2 and GLM. The layers after the last predict further tokens."""
    c = sizes(config)
    layers = join("model.layers", range(c.num_hidden_layers + c.num_nextn_predict_layers))
    mlps = join(layers, "mlp")
    first, moe = mlps[: c.first_k_dense_replace], mlps[c.first_k_dense_replace :]
    hidden, extra = c.hidden_size, layers[c.num_hidden_layers :]
    yield from tables(c, norm=norm)
    yield from norms(join(layers, BLOCK_NORMS), hidden, norm)
    if "kv_lora_rank" in config:
        yield from latent_attention(layers, c, attending or scheme, norm)
    else:
        yield from attention(layers, c, scheme, "qkv", head_norm=True)
    if "index_n_heads" in config:
        kinds = [*config.get("indexer_types", ()), *["full"] * len(layers)]
        own = join(
            [n for n, k in zip(layers, kinds, strict=False) if k == "full"], "self_attn.indexer"
        )
        yield join(own, "k_norm", ["weight", "bias"]), norm, (c.index_head_dim,)
        yield join(own, "weights_proj"), LINEAR, (c.index_n_heads, hidden)
        yield join(own, "wk"), scheme, (c.index_head_dim, hidden)
        yield join(own, "wq_b"), scheme, (c.index_n_heads * c.index_head_dim, c.q_lora_rank)
    yield from mlp(first, hidden, c.intermediate_size, scheme)
    yield join(moe, "gate"), LINEAR, (c.n_routed_experts, hidden)
    yield join(moe, "gate.e_score_correction_bias"), F32, (c.n_routed_experts,)
    yield from mlp(join(moe, "shared_experts"), hidden, c.moe_intermediate_size, scheme)
    each = join(moe, "experts", range(c.n_routed_experts))
    yield from mlp(each, hidden, c.moe_intermediate_size, experts or scheme)
    yield join(extra, "eh_proj"), LINEAR, (hidden, 2 * hidden)
    yield from norms(join(extra, ["enorm", "hnorm", "shared_head.norm"]), hidden, norm)
    for name, own in zip(("embed_tokens", "shared_head.head"), own_tables, strict=False):
        yield join(extra, name), own, (c.vocab_size, hidden)


def kimi_k2(config, scheme):
    yield from deepseek_like(config, scheme)
    layers = join("model.layers", range(config["num_hidden_layers"]))
    yield join(layers, "self_attn.rotary_emb.inv_freq"), BF16, (56,)


def kimi_k25(config, experts):
    yield from under("language_model", deepseek_like(config["text_config"], LINEAR, experts))
    v = sizes(config, "vision_config")
    size, blocks = (
        v.vt_hidden_size,
        join("vision_tower.encoder.blocks", range(v.vt_num_hidden_layers)),
    )
    yield from layer_norms(join(blocks, ["norm0", "norm1"]), size)
    yield from layer_norms(["mm_projector.pre_norm", "vision_tower.encoder.final_layernorm"], size)
    yield from biased(join(blocks, "mlp.fc0"), v.vt_intermediate_size, size)
    yield from biased(join(blocks, "mlp.fc1"), size, v.vt_intermediate_size)
    yield from biased(join(blocks, "wqkv"), 3 * size, size)
    yield from biased(join(blocks, "wo"), size, size)
    yield from biased(["mm_projector.proj.0"], 4 * size, 4 * size)
    yield from biased(["mm_projector.proj.2"], v.text_hidden_size, 4 * size)
    yield ["vision_tower.patch_embed.pos_emb"], LINEAR, (64, 64, size)
    yield ["vision_tower.patch_embed.proj"], LINEAR, (size, 3, 14, 14)
    yield ["vision_tower.patch_embed.proj.bias"], BF16, (size,)


def kimi_linear(config):
    c, k = sizes(config), sizes(config, "linear_attn_config")
    layers, hidden = join("model.layers", range(c.num_hidden_layers)), c.hidden_size
    own, width = join([layers[n - 1] for n in k.kda_layers], "self_attn"), k.num_heads * k.head_dim
    yield from tables(c)
    yield from norms(join(layers, BLOCK_NORMS), hidden)
    yield from latent_attention([layers[n - 1] for n in k.full_attn_layers], c, LINEAR)
    yield join(own, "A_log"), F32, (1, 1, k.num_heads, 1)
    yield join(own, "dt_bias"), F32, (width,)
    yield join(own, "b_proj"), LINEAR, (k.num_heads, hidden)
    yield join(own, ["f_a_proj", "g_a_proj"]), LINEAR, (k.head_dim, hidden)
    yield join(own, ["f_b_proj", "g_b_proj"]), LINEAR, (width, k.head_dim)
    yield join(own, ["q_conv1d", "k_conv1d", "v_conv1d"]), LINEAR, (width, 1, 4)
    yield join(own, ["q_proj", "k_proj", "v_proj"]), LINEAR, (width, hidden)
    yield join(own, "o_proj"), LINEAR, (hidden, width)
    yield from norms(join(own, "o_norm"), k.head_dim)
    yield from mlp(join(layers[0], "mlp"), hidden, c.intermediate_size, LINEAR)
    moe, width = join(layers[1:], "block_sparse_moe"), c.moe_intermediate_size
    yield join(moe, "gate"), LINEAR, (c.num_experts, hidden)
    yield join(moe, "gate.e_score_correction_bias"), BF16, (c.num_experts,)
    yield from mlp(join(moe, "shared_experts"), hidden, width, LINEAR)
    yield from mlp(join(moe, "experts", range(c.num_experts)), hidden, width, LINEAR, W123)


def deepseek_v4(config):
    c, scheme = sizes(config), fp8("scale", "F8_E8M0")
    layers = [*join("layers", range(c.num_hidden_layers)), "mtp.0"]
    own, ffn, hidden = join(layers, "attn"), join(layers, "ffn"), c.hidden_size
    heads, ranks = c.num_attention_heads * c.head_dim, c.o_groups * c.o_lora_rank
    yield ["embed", "head"], LINEAR, (c.vocab_size, hidden)
    yield from norms(["norm", *join(layers, ["attn_norm", "ffn_norm"])], hidden)
    for names, rows, scales in (
        (["hc_head", "mtp.0.hc_head"], 4, 1),
        (join(layers, ["hc_attn", "hc_ffn"]), 24, 3),
    ):
        for end, shape in (("base", (rows,)), ("fn", (rows, 4 * hidden)), ("scale", (scales,))):
            yield [f"{name}_{end}" for name in names], F32, shape
    yield join(own, "attn_sink"), F32, (c.num_attention_heads,)
    yield from norms(join(own, "kv_norm"), c.head_dim)
    yield from norms(join(own, "q_norm"), c.q_lora_rank)
    yield join(own, "wkv"), scheme, (c.head_dim, hidden)
    yield join(own, "wq_a"), scheme, (c.q_lora_rank, hidden)
    yield join(own, "wq_b"), scheme, (heads, c.q_lora_rank)
    yield join(own, "wo_a"), scheme, (ranks, heads // c.o_groups)
    yield join(own, "wo_b"), scheme, (hidden, ranks)
    by_4, by_128 = (
        [n for n, r in zip(own, c.compress_ratios, strict=True) if r == k] for k in (4, 128)
    )
    indexers = join(by_4, "indexer")
    for names, ratio, size in (
        (by_128, 128, c.head_dim),
        (by_4, 4, c.head_dim),
        (indexers, 4, c.index_head_dim),
    ):
        width = size * (2 if ratio == 4 else 1)  # Its windows overlap.
        yield join(names, "compressor.ape"), F32, (ratio, width)
        yield join(names, "compressor", ["wgate", "wkv"]), LINEAR, (width, hidden)
        yield from norms(join(names, "compressor.norm"), size)
    yield join(indexers, "weights_proj"), LINEAR, (c.index_n_heads, hidden)
    yield join(indexers, "wq_b"), scheme, (c.index_n_heads * c.index_head_dim, c.q_lora_rank)
    yield join(ffn, "gate"), LINEAR, (c.n_routed_experts, hidden)
    yield join(ffn[: c.num_hash_layers], "gate.tid2eid"), I64, (c.vocab_size, c.num_experts_per_tok)
    yield join(ffn[c.num_hash_layers :], "gate.bias"), F32, (c.n_routed_experts,)
    yield from mlp(join(ffn, "shared_experts"), hidden, c.moe_intermediate_size, scheme, W123)
    each = join(ffn, "experts", range(c.n_routed_experts))
    yield from mlp(each, hidden, c.moe_intermediate_size, DEEPSEEK_FP4, W123)
    yield join("mtp.0", ["e_proj", "h_proj"]), scheme, (hidden, hidden)
    yield from norms(join("mtp.0", ["enorm", "hnorm", "norm"]), hidden)


def minimax_experts(layers, c, scheme):
    moe, count = join(layers, "block_sparse_moe"), c.num_local_experts
    yield join(moe, "gate.weight"), F32, (count, c.hidden_size)
    yield join(moe, "e_score_correction_bias"), F32, (count,)
    yield from mlp(
        join(moe, "experts", range(count)), c.hidden_size, c.intermediate_size, scheme, W123
    )


def minimax_m2(config, scheme):
    c = sizes(config)
    layers = join("model.layers", range(c.num_hidden_layers))
    yield from tables(c)
    yield from norms(join(layers, BLOCK_NORMS), c.hidden_size)
    yield from attention(layers, c, scheme)
    yield from norms(join(layers, "self_attn.q_norm"), c.num_attention_heads * c.head_dim)
    yield from norms(join(layers, "self_attn.k_norm"), c.num_key_value_heads * c.head_dim)
    yield from minimax_experts(layers, c, scheme)


def minimax_m3(config, scheme):
    c, v = sizes(config, "text_config"), sizes(config, "vision_config")
    layers, hidden = join("language_model.model.layers", range(c.num_hidden_layers)), c.hidden_size
    first, index = c.moe_layer_freq.count(0), sizes(c.sparse_attention_config)
    yield from tables(c, "language_model.model", "language_model.lm_head")
    yield from norms(join(layers, BLOCK_NORMS), hidden)
    yield from attention(layers, c, scheme, head_norm=True)
    yield from mlp(join(layers[:first], "mlp"), hidden, c.dense_intermediate_size, scheme)
    yield from minimax_experts(layers[first:], c, scheme)
    shared = join(layers[first:], "block_sparse_moe.shared_experts")
    yield from mlp(shared, hidden, c.shared_intermediate_size, scheme)
    own, size = join(layers[first:], "self_attn"), index.sparse_index_dim
    yield from norms(join(own, ["index_q_norm", "index_k_norm"]), size)
    yield join(own, "index_k_proj"), scheme, (size, hidden)
    yield join(own, "index_q_proj"), scheme, (index.sparse_num_index_heads * size, hidden)
    tower, size = "vision_tower.vision_model", v.hidden_size
    blocks = join(tower, "encoder.layers", range(v.num_hidden_layers))
    yield from biased(["multi_modal_projector.linear_1"], hidden, size)
    yield from biased(
        join(["multi_modal_projector", "patch_merge_mlp"], "linear_2"), hidden, hidden
    )
    yield from biased(["patch_merge_mlp.linear_1"], hidden, 4 * hidden)
    yield join(tower, "embeddings.patch_embedding.weight"), F32, (size, 3, 2, 14, 14)
    yield from layer_norms(
        [f"{tower}.pre_layrnorm", *join(blocks, ["layer_norm1", "layer_norm2"])], size
    )
    yield from biased(join(blocks, "mlp.fc1"), v.intermediate_size, size)
    yield from biased(join(blocks, "mlp.fc2"), size, v.intermediate_size)
    yield from biased(
        join(blocks, "self_attn", ["q_proj", "k_proj", "v_proj", "out_proj"]), size, size
    )


def qwen_moe(config, scheme=LINEAR, stacks=None):
    """Qwen3 and its successors. `stacks` is the order of a stack's last dimensions, 1 or -1."""
    c = sizes(config.get("text_config", config))
    trunk, hidden = "model.language_model" if "text_config" in config else "model", c.hidden_size
    layers, is_hybrid = (
        join(trunk, "layers", range(c.num_hidden_layers)),
        "linear_num_key_heads" in vars(c),
    )
    linear = [layer for n, layer in enumerate(layers) if is_hybrid and n % 4 < 3]
    layers += ["mtp.layers.0"] * is_hybrid
    yield from tables(c, trunk)
    yield from norms(join(layers, BLOCK_NORMS), hidden)
    full = [layer for layer in layers if layer not in linear]
    yield from attention(full, c, scheme, head_norm=True, queries=1 + is_hybrid)
    moe, count, width = join(layers, "mlp"), c.num_experts, c.moe_intermediate_size
    yield join(moe, "gate"), LINEAR, (count, hidden)
    if stacks:
        yield join(moe, "experts.gate_up_proj"), BF16, (count, *(2 * width, hidden)[::stacks])
        yield join(moe, "experts.down_proj"), BF16, (count, *(hidden, width)[::stacks])
    else:
        yield from mlp(join(moe, "experts", range(count)), hidden, width, scheme)
    if is_hybrid:
        yield from _gated_delta(join(linear, "linear_attn"), c, apart="text_config" in config)
        yield from mlp(
            join(moe, "shared_expert"), hidden, c.shared_expert_intermediate_size, scheme
        )
        yield join(moe, "shared_expert_gate"), LINEAR, (1, hidden)
        yield ["mtp.fc"], LINEAR, (hidden, 2 * hidden)
        yield from norms(
            join("mtp", ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]), hidden
        )
    if "vision_config" in config:
        yield from under("model.visual", _qwen_vision(sizes(config, "vision_config")))


def _gated_delta(own, c, apart):
    heads, keys = c.linear_num_value_heads, c.linear_num_key_heads * c.linear_key_head_dim
    values = heads * c.linear_value_head_dim
    mixed = 2 * keys + values
    split = {"qkv": mixed, "z": values, "b": heads, "a": heads}
    for name, rows in (split if apart else {"qkvz": mixed + values, "ba": 2 * heads}).items():
        yield join(own, f"in_proj_{name}"), LINEAR, (rows, c.hidden_size)
    yield join(own, ["A_log", "dt_bias"]), BF16, (heads,)
    yield join(own, "conv1d"), LINEAR, (mixed, 1, 4)
    yield join(own, "out_proj"), LINEAR, (c.hidden_size, values)
    yield from norms(join(own, "norm"), c.linear_value_head_dim)


def _qwen_vision(v):
    blocks, size = join("blocks", range(v.depth)), v.hidden_size
    deep = join("deepstack_merger_list", range(len(v.deepstack_visual_indexes)))
    yield from layer_norms(["merger.norm", *join(blocks, ["norm1", "norm2"])], size)
    yield from layer_norms(join(deep, "norm"), 4 * size)
    yield from biased(join(blocks, "attn.qkv"), 3 * size, size)
    yield from biased(join(blocks, "attn.proj"), size, size)
    yield from biased(join(blocks, "mlp.linear_fc1"), v.intermediate_size, size)
    yield from biased(join(blocks, "mlp.linear_fc2"), size, v.intermediate_size)
    yield from biased(join(["merger", *deep], "linear_fc1"), 4 * size, 4 * size)
    yield from biased(join(["merger", *deep], "linear_fc2"), v.out_hidden_size, 4 * size)
    yield ["patch_embed.proj"], LINEAR, (size, 3, 2, 16, 16)
    yield ["patch_embed.proj.bias"], BF16, (size,)
    yield ["pos_embed"], LINEAR, (v.num_position_embeddings, size)


def gemma4(config):
    c, v = sizes(config, "text_config"), sizes(config, "vision_config")
    layers, hidden = join("model.language_model.layers", range(c.num_hidden_layers)), c.hidden_size
    around = [*BLOCK_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm"]
    yield from tables(c, "model.language_model", head="")
    yield from norms(join(layers, around), hidden)
    yield join(layers, "layer_scalar"), BF16, (1,)
    yield from mlp(join(layers, "mlp"), hidden, c.intermediate_size, LINEAR)
    yield from attention([n for n in layers if n not in layers[5::6]], c, LINEAR, head_norm=True)
    wide = {"head_dim": c.global_head_dim, "num_key_value_heads": c.num_global_key_value_heads}
    for names, scheme, shape in attention(
        layers[5::6], sizes(vars(c) | wide), LINEAR, head_norm=True
    ):
        yield [name for name in names if "v_proj" not in name], scheme, shape  # Keys are values.
    tower, size = "model.vision_tower", v.hidden_size
    blocks = join(tower, "encoder.layers", range(v.num_hidden_layers))
    yield from norms(join(blocks, around), size)
    yield from norms(join(blocks, "self_attn", ["q_norm", "k_norm"]), v.head_dim)
    yield join(blocks, "self_attn", [f"{x}_proj" for x in "qkvo"], "linear"), LINEAR, (size, size)
    for names, scheme, shape in mlp(join(blocks, "mlp"), size, v.intermediate_size, LINEAR):
        yield join(names, "linear"), scheme, shape
    yield join(tower, "patch_embedder.input_proj"), LINEAR, (size, 768)
    yield (
        join(tower, "patch_embedder.position_embedding_table"),
        BF16,
        (2, v.position_embedding_size, size),
    )
    yield join(tower, ["std_bias", "std_scale"]), BF16, (size,)
    yield ["model.embed_vision.embedding_projection"], LINEAR, (hidden, size)


def gpt_oss(config, scheme):
    """As OpenAI stores it, or with a scheme for linear layers, as Unsloth does."""
    c, as_layers = sizes(config), scheme.name != "{}"
    layers, hidden = join("model.layers", range(c.num_hidden_layers)), c.hidden_size
    count, width, experts = c.num_local_experts, c.intermediate_size, join(layers, "mlp.experts")
    yield from tables(c)
    yield from norms(join(layers, BLOCK_NORMS), hidden)
    yield from attention(layers, c, scheme if as_layers else LINEAR, "qkvo")
    yield join(layers, "self_attn.sinks"), BF16, (c.num_attention_heads,)
    yield from biased(join(layers, "mlp.router", "linear" * as_layers), count, hidden)
    for name, inputs, outputs in (
        ("gate_up_proj", hidden, 2 * width),
        ("down_proj", width, hidden),
    ):
        if as_layers:
            yield from biased(join(experts, f"{name}s", range(count)), outputs, inputs, scheme)
        else:
            yield join(experts, name), scheme, (count, inputs, outputs)
            yield join(experts, f"{name}_bias"), BF16, (count, outputs)


def llama4(config, experts, scheme=LINEAR):
    c, v = sizes(config, "text_config"), sizes(config, "vision_config")
    layers, hidden = join("language_model.model.layers", range(c.num_hidden_layers)), c.hidden_size
    step, count, width = c.interleave_moe_layer_step, c.num_local_experts, c.intermediate_size
    moe = (feeds := join(layers, "feed_forward"))[step - 1 :: step]
    yield from tables(c, "language_model.model", "language_model.lm_head")
    yield from norms(join(layers, BLOCK_NORMS), hidden)
    yield from attention(layers, c, LINEAR)
    yield from mlp([n for n in feeds if n not in moe], hidden, c.intermediate_size_mlp, scheme)
    yield from mlp(join(moe, "shared_expert"), hidden, width, scheme)
    yield join(moe, "router"), LINEAR, (count, hidden)
    if experts.name == "{}":
        yield join(moe, "experts.gate_up_proj"), experts, (count, hidden, 2 * width)
        yield join(moe, "experts.down_proj"), experts, (count, width, hidden)
    else:
        yield from mlp(join(moe, "experts", range(count)), hidden, width, experts)
    yield ["multi_modal_projector.linear_1"], LINEAR, (hidden, v.vision_output_dim)
    yield from under("vision_model", _llama4_vision(v))


def _llama4_vision(v):
    blocks, size = join("model.layers", range(v.num_hidden_layers)), v.hidden_size
    yield ["class_embedding"], BF16, (size,)
    yield ["positional_embedding_vlm"], BF16, (577, size)
    yield ["patch_embedding.linear"], LINEAR, (size, 588)
    yield from layer_norms(["layernorm_pre", "layernorm_post", *join(blocks, BLOCK_NORMS)], size)
    yield from biased(join(blocks, "self_attn", [f"{x}_proj" for x in "qkvo"]), size, size)
    yield from biased(join(blocks, "mlp.fc1"), v.intermediate_size, size)
    yield from biased(join(blocks, "mlp.fc2"), size, v.intermediate_size)
    yield ["vision_adapter.mlp.fc1"], LINEAR, (v.projector_input_dim, v.intermediate_size)
    yield ["vision_adapter.mlp.fc2"], LINEAR, (v.projector_output_dim, v.projector_output_dim)
