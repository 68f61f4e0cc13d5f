"""New weights for a running model: `reload_weights`."""

import pytest
import torch
import vllm_on_cpu
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm_loading import loader_for
from vllm_on_cpu import PROMPT, SETTINGS, in_children, on_ranks

from engine_models import (
    DOWN,
    assert_same,
    changed,
    damaged_dense,
    state_of,
    write_lora,
    write_model,
)
from shardload import CheckpointError
from shardload.serving.vllm import dry_run

WIDE = {"intermediate_size": 8192}  # The stand-ins of so large a layer are given back.


def running(config, load_format):
    config.compilation_config.static_forward_context.clear()
    return loader_for(config, load_format).load_model(config, config.model_config)


def reloaded(config, model, source):
    reload_weights(config, model, None, str(source), True)
    return state_of(model)


def check_reload(config, new):
    dry_run._KEPT_BYTES = 1 << 20
    ours, default = running(config, "shardload"), running(config, "auto")
    old = state_of(ours)
    now = reloaded(config, ours, new)
    config.load_config.load_format = "auto"
    assert_same(now, reloaded(config, default, new))
    assert not any(torch.equal(now[name], old[name]) for name in old)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("qwen3", WIDE), ("qwen2", {"tie_word_embeddings": True})],
    ids=["wide", "tied, with biases"],
)
def test_a_reload_gives_what_the_default_loader_gives(tmp_path, model_type, settings):
    vllm_on_cpu.import_models()
    for seed, name in enumerate(("old", "new")):
        write_model(tmp_path / name, model_type, seed=seed, **settings)
    flags = {"load_format": "shardload", "tensor_parallel_size": 2}
    on_ranks(check_reload, tmp_path / "old", tmp_path / "new", **flags)


def check_refusals(config, cases):
    model = running(config, "shardload")
    before = reloaded(config, model, config.model_config.model)
    for source, pattern in cases:
        with pytest.raises(CheckpointError, match=pattern):
            reloaded(config, model, source)
        assert_same(state_of(model), before)


@pytest.mark.parametrize("model_type", ["qwen3", "llama"])
def test_a_refused_reload_changes_no_rank(tmp_path, model_type):
    vllm_on_cpu.import_models()
    write_model(tmp_path / "old", model_type)
    write_model(tmp_path / "new", model_type, seed=1)
    half = torch.ones(128, 256)
    half[5, 200] = torch.nan  # Only the second rank reads it.
    damage = [*damaged_dense(), ({DOWN: half}, "gets NaN"), ({"dawn": torch.ones(1)}, "dawn")]
    cases = [
        (changed(tmp_path / "new", tmp_path / str(number), tensors), pattern)
        for number, (tensors, pattern) in enumerate(damage)
    ]
    flags = {"load_format": "shardload", "tensor_parallel_size": 2}
    on_ranks(check_refusals, tmp_path / "old", cases, **flags)


def tokens_after_reloads(model, sources, settings):
    llm, answers = LLM(model, **SETTINGS | settings), []
    try:
        for source in sources:
            try:
                llm.collective_rpc("reload_weights", kwargs={"weights_path": source})
            except CheckpointError as error:
                answers.append(str(error))
            llm.reset_prefix_cache()
            sampling = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
            (result,) = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
            answers.append(list(result.outputs[0].token_ids))
        return answers
    finally:
        llm.llm_engine.engine_core.shutdown()


def test_the_engine_serves_on_after_a_refusal_and_takes_the_next_weights(tmp_path, bucket):
    vllm_on_cpu.import_models()
    models = [write_model(tmp_path / str(seed), "qwen3", seed=seed) for seed in range(2)]
    deltas = write_lora(tmp_path / "lora", models[0], ["q_proj", "down_proj"])
    for model in models:
        for name, delta in deltas.items():
            model.get_parameter(name).data += delta
    old, new = map(vllm_on_cpu.reference_tokens, models)
    damaged = changed(tmp_path / "1", tmp_path / "damaged", {"model.norm.weight": None})
    first, second = (bucket.push(name, tmp_path / name) for name in "01")
    options = {"adapters": [str(tmp_path / "lora")]}
    settings = {"load_format": "shardload", "model_loader_extra_config": options}
    sources = [None, str(damaged), second]
    ((again, refusal, *tokens),) = in_children(tokens_after_reloads, (first, sources, settings))
    assert "'model.norm.weight' is missing" in refusal
    assert [again, *tokens] == [old, old, new] != [old] * 3
