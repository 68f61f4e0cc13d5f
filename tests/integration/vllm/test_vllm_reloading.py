"""New weights for a running model: `reload_weights`."""

import pytest
import torch
import vllm_on_cpu
from safetensors.torch import load_file
from vllm import LLM, SamplingParams
from vllm.config import WeightTransferConfig
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm_loading import loader_for
from vllm_on_cpu import PROMPT, SETTINGS, in_children, on_ranks

from engine_models import (
    DOWN,
    HARMLESS_SETTINGS,
    assert_same,
    changed,
    damaged_dense,
    other_configs,
    state_of,
    write_lora,
    write_model,
)
from shardload import CheckpointError
from shardload.serving.vllm import dry_run

WIDE = {"intermediate_size": 8192}  # The stand-ins of so large a layer are given back.


def running(config, load_format, **options):
    config.compilation_config.static_forward_context.clear()
    return loader_for(config, load_format, **options).load_model(config, config.model_config)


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


def check_refusals(config, cases, resaved):
    model, path = running(config, "shardload"), config.model_config.model
    before = reloaded(config, model, path)
    for source, pattern in cases:
        with pytest.raises(CheckpointError, match=pattern):
            reloaded(config, model, source)
        assert_same(state_of(model), before)
        assert config.model_config.model == path
    now = reloaded(config, model, resaved)
    assert_same(now, state_of(running(config, "auto")))
    assert not any(torch.equal(now[name], before[name]) for name in now)


@pytest.mark.parametrize(
    ("model_type", "size", "stages"), [("qwen3", 2, 1), ("llama", 2, 1), ("qwen3", 2, 2)]
)
def test_a_refused_reload_changes_no_rank(tmp_path, model_type, size, stages):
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
    cases += other_configs(tmp_path / "new")
    resaved = changed(tmp_path / "new", tmp_path / "resaved", {}, **HARMLESS_SETTINGS)
    sizes = {"tensor_parallel_size": size, "pipeline_parallel_size": stages}
    on_ranks(check_refusals, tmp_path / "old", cases, resaved, load_format="shardload", **sizes)


def check_replicas(config, sources):
    model = running(config, "shardload")
    try:
        reloaded(config, model, sources[torch.distributed.get_rank() // 2])
    except CheckpointError as error:
        return str(error)


def test_the_stages_of_one_replica_fail_together_and_alone(tmp_path):
    vllm_on_cpu.import_models()
    write_model(valid := tmp_path / "valid", "qwen3")
    sources = valid, changed(valid, tmp_path / "damaged", {DOWN: None})  # Of the second stage.
    settings = {"load_format": "shardload", "pipeline_parallel_size": 2, "replicas": 2}
    answers = on_ranks(check_replicas, valid, sources, **settings)
    assert answers[:2] == [None, None]
    assert all("down_proj.weight' is missing" in answer for answer in answers[2:])


def check_untying(config, untied):
    model = running(config, "shardload")
    with pytest.raises(CheckpointError, match=r"'lm_head\.weight' differs .* vLLM ties them"):
        reloaded(config, model, untied)


def test_a_tied_model_refuses_weights_with_a_head_of_their_own(tmp_path):
    vllm_on_cpu.import_models()
    for tied in (True, False):
        write_model(tmp_path / str(tied), "qwen3", tie_word_embeddings=tied)
    on_ranks(check_untying, tmp_path / "True", tmp_path / "False", load_format="shardload")


def check_given_tensors(config, new, adapter):
    tensors = list(load_file(new / "model.safetensors").items())
    adapted = running(config, "shardload", adapters=adapter)
    before = state_of(adapted)
    with pytest.raises(CheckpointError, match="adapters merged in"):
        reload_weights(config, adapted, tensors, None, True)
    assert_same(state_of(adapted), before)

    plain = running(config, "shardload")
    reload_weights(config, plain, tensors, None, True)
    config.model_config.model = str(new)
    config.weight_transfer_config = WeightTransferConfig()
    assert_same(state_of(plain), state_of(running(config, "shardload")))
    with pytest.raises(CheckpointError, match="--weight-transfer-config would drop the adapters"):
        running(config, "shardload", adapters=adapter)


def test_tensors_from_memory_are_taken_only_without_adapters(tmp_path):
    vllm_on_cpu.import_models()
    write_lora(tmp_path / "lora", write_model(tmp_path / "old", "qwen3"), ["q_proj"])
    write_model(tmp_path / "new", "qwen3", seed=1)
    arguments = tmp_path / "new", str(tmp_path / "lora")
    on_ranks(check_given_tensors, tmp_path / "old", *arguments, load_format="shardload")


def check_torchao(config, other, pattern):
    """Its plain tensors stand in for torchao's, which is not installed."""
    model = running(config, "shardload")
    config.load_config.safetensors_load_strategy = "torchao"
    with pytest.raises(CheckpointError, match=pattern):
        reloaded(config, model, other)


def test_files_that_vllm_reads_itself_must_have_the_same_config(tmp_path):
    vllm_on_cpu.import_models()
    write_model(tmp_path / "old", "qwen3")
    case = other_configs(tmp_path / "old")[0]
    on_ranks(check_torchao, tmp_path / "old", *case, load_format="shardload")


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
