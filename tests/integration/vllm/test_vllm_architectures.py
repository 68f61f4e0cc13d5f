"""Parameters after our loader and after vLLM's default one, for models of every kind, at TP 2."""

from unittest import mock

import pytest
import torch
import transformers
import vllm_on_cpu
from safetensors.torch import load_file
from vllm_loading import filled, loaded, loader_for
from vllm_on_cpu import configured, on_ranks

from engine_models import (
    QUANTIZED,
    SIZES,
    assert_same,
    changed,
    failures,
    state_of,
    write_model,
    write_mxfp4,
    write_quantized,
    write_sentence_transformer,
    write_shrunk,
)

DENSE = (
    "apertus bloom cohere exaone4 gemma2 gemma3_text glm4 gpt2 gpt_neox granite llama mistral "
    "nemotron olmo2 opt phi3 qwen2 qwen3 starcoder2"
)
EXPERTS = (
    "deepseek_v2 deepseek_v3 ernie4_5_moe gemma4_text glm4_moe granitemoe minimax_m2 mixtral "
    "olmoe phimoe qwen2_moe qwen3_moe"
)
HYBRID = "falcon_h1 granitemoehybrid lfm2_moe mamba2 qwen3_5_text qwen3_next zamba2"
MULTIMODAL = "gemma3 internvl llava qwen2_vl qwen2_5_vl qwen3_vl qwen3_5"
POOLING = (
    "BertModel BertForSequenceClassification BertForTokenClassification ModernBertModel "
    "XLMRobertaForSequenceClassification Qwen3ForSequenceClassification Qwen2Model"
)


def shrunk(model_type, task="causal", **settings):
    return lambda folder: (write_shrunk(folder, model_type, task), settings)


def pooling(name):
    def write(folder):
        model_class = getattr(transformers, name)
        sizes = SIZES | {"num_hidden_layers": 2, "num_key_value_heads": 2, "pad_token_id": 1}
        model = model_class(model_class.config_class(**sizes))
        for param in model.parameters():
            param.data.normal_(0, 0.1)
        model.save_pretrained(folder)
        return folder, {"runner": "pooling"}

    return write


def eagle(folder):
    """It has no embedding and no head, since it gets the target's."""
    target, plain = (folder.with_name(f"{folder.name}-{part}") for part in ("target", "plain"))
    write_model(target, "llama")
    write_model(plain, "llama", num_hidden_layers=1)
    weights = load_file(plain / "model.safetensors")
    layers = {n.removeprefix("model."): t for n, t in weights.items() if ".layers." in n}
    layers |= {"fc.weight": torch.randn(128, 256), "layers.0.input_layernorm.weight": None}
    changed(plain, folder, dict.fromkeys(weights) | layers)
    draft = {"method": "eagle", "model": str(folder), "num_speculative_tokens": 2}
    return target, {"speculative_config": draft}


def quantized(scheme, model_type):
    return lambda folder: (write_quantized(folder, scheme, model_type), {})


CASES = {
    **{name: shrunk(name) for name in f"{DENSE} {EXPERTS} {HYBRID}".split()},
    **{name: shrunk(name, "image-text") for name in MULTIMODAL.split()},
    **{name: pooling(name) for name in POOLING.split()},
    "sentence-transformers": lambda folder: (write_sentence_transformer(folder), {}),
    "a language model for embeddings": shrunk("qwen3", runner="pooling", convert="embed"),
    "a vision encoder alone": shrunk("qwen2_5_vl", "image-text", mm_encoder_only=True),
    "expert parallel": shrunk("deepseek_v3", enable_expert_parallel=True),
    "eagle": eagle,
    **{scheme: quantized(scheme, "qwen3") for scheme in QUANTIZED},
    **{f"{scheme} experts": quantized(scheme, "qwen3_moe") for scheme in QUANTIZED},
    "mxfp4 experts": lambda folder: (write_mxfp4(folder), {}),
}
PIPELINED = ("llama", "qwen3", "gemma2", "qwen3_moe", "deepseek_v3", "qwen3_next", "qwen2_5_vl")


def compare_case(folder, settings):
    with configured(
        folder, **{"dtype": "bfloat16", "tensor_parallel_size": 2} | settings
    ) as config:
        default = loaded(config, "auto")
        model = filled(config)
        assert_same(state_of(model), default)
        if not config.speculative_config:
            # The checks of a reload pass too. What follows them needs kernels.
            with mock.patch("shardload.serving.vllm.loader.reload_weights_from_iterator"):
                loader_for(config, "shardload").reload_model(config, config.model_config, model)
            assert_same(state_of(model), default)


def compare_all(_, cases):
    return failures(compare_case, cases)


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """The ranks start once for each number of stages, for all the tests that were selected."""
    vllm_on_cpu.import_models()
    root, found = tmp_path_factory.mktemp("architectures"), {}
    selected = [i.callspec.params for i in request.session.items if i.module is request.module]
    names = dict.fromkeys(params["name"] for params in selected)
    written = {name: CASES[name](root / str(number)) for number, name in enumerate(names)}
    first = write_shrunk(root / "first", "qwen3_moe")  # vLLM then makes the experts' groups too.
    for stages in {params["stages"] for params in selected}:
        sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": stages}
        chosen = [params["name"] for params in selected if params["stages"] == stages]
        cases = {name: (written[name][0], written[name][1] | sizes) for name in chosen}
        found[stages] = on_ranks(compare_all, first, cases, **sizes)
    return found


@pytest.mark.parametrize(
    ("name", "stages"), [*((name, 1) for name in CASES), *((name, 2) for name in PIPELINED)]
)
def test_parameters_equal_those_of_the_default_loader(outcomes, name, stages):
    for rank in outcomes[stages]:
        if rank[name]:
            pytest.fail(rank[name], pytrace=False)
