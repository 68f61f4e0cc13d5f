"""The decoder under `torch.compile(fullgraph=True)`, against itself in eager and transformers."""

import pytest
import torch

import shardload
from support import TOKENS, assert_close, reference_logits, tiny_model

YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
DENSE = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 13}
MODELS = {
    "qwen2": DENSE | {"rope_parameters": {"rope_theta": 500.0, **YARN}},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [0], "experts_implementation": "eager"},
}


def compile_anew(model, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend=backend)


def logits_before_and_after_a_reload(group, first, second, expert_parallel):
    options = {"group": group, "device": "cpu", "expert_parallel": expert_parallel}
    model, tokens = shardload.from_pretrained(first, **options), torch.tensor(TOKENS)
    compiled = compile_anew(model)
    before = compiled(tokens), model(tokens)
    shardload.reload(model, second)
    with torch.compiler.set_stance("fail_on_recompile"):
        return before, (compiled(tokens), model(tokens))


@pytest.mark.parametrize(
    ("kind", "size", "expert_parallel"),
    [*((kind, size, False) for kind in MODELS for size in (1, 2)), ("qwen3_moe", 2, True)],
)
def test_compiled_logits_equal_eager_ones(ranks, tmp_path, kind, size, expert_parallel):
    references = [tiny_model(kind, seed, **MODELS[kind]) for seed in range(2)]
    folders = [tmp_path / "first", tmp_path / "second"]
    for reference, folder in zip(references, folders, strict=True):
        reference.save_pretrained(folder)
    for results in ranks.run(size, logits_before_and_after_a_reload, *folders, expert_parallel):
        for (compiled, eager), reference in zip(results, references, strict=True):
            assert torch.equal(compiled, eager)
            assert_close(compiled, reference_logits(reference))


def test_one_graph_serves_all_batch_sizes_and_lengths(llama):
    """torch gives up on a full graph after eight compilations."""
    model = shardload.from_pretrained(llama, device="cpu")
    compiled, generator = compile_anew(model, "eager"), torch.Generator().manual_seed(0)
    for count in range(2, 12):
        tokens = torch.randint(37, (count, count + 3), generator=generator)
        with torch.compiler.set_stance("fail_on_recompile" if count > 3 else "default"):
            assert_close(compiled(tokens), model(tokens))
