"""Parameters after our loader and after SGLang's default one, at TP 2."""

import pytest
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.update_config import adjust_config_with_unaligned_cpu_tp
from sglang_loading import compare
from sglang_on_cpu import ModelConfig, import_models, on_ranks

from engine_models import failures, write_quantized, write_shrunk

# Each model type, and SGLang's module for it.
MODULES = {
    "llama": "llama",
    "phi3": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3_causal",
    "gpt2": "gpt2",
    "olmo2": "olmo2",
    "mixtral": "mixtral",
    "qwen3_moe": "qwen3_moe",
    "glm4_moe": "glm4_moe",
    "gpt_oss": "gpt_oss",
    "deepseek_v3": "deepseek_v2",
    "qwen3_next": "qwen3_next",
    "qwen2_5_vl": "qwen2_5_vl",
    "mllama": "mllama",
}
SCHEMES = ("fp8", "fp8 blocks", "gptq", "awq", "int8")
SPLITS = {
    "tensors": ((*MODULES, *SCHEMES), []),
    "experts": (("qwen3_moe", "deepseek_v3"), ["--ep-size", "2"]),
}


def compare_folder(folder):
    model_config = ModelConfig(str(folder), dtype="float16" if folder.name == "awq" else "bfloat16")
    compare(adjust_config_with_unaligned_cpu_tp(model_config, LoadConfig(), 2))


def compare_all(_, folders):
    return failures(compare_folder, {name: [folder] for name, folder in folders.items()})


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    import_models(*MODULES.values())
    root = tmp_path_factory.mktemp("architectures")
    for name in MODULES:
        write_shrunk(
            root / name, name, "image-text" if name in ("qwen2_5_vl", "mllama") else "causal"
        )
    for scheme in SCHEMES:
        write_quantized(root / scheme, scheme)
    return {
        split: on_ranks(
            compare_all, root / "qwen3_moe", {n: root / n for n in names}, size=2, flags=flags
        )
        for split, (names, flags) in SPLITS.items()
    }


@pytest.mark.parametrize(
    ("name", "split"), [(name, split) for split, (names, _) in SPLITS.items() for name in names]
)
def test_parameters_equal_those_of_the_default_loader(outcomes, name, split):
    for rank in outcomes[split]:
        if rank[name]:
            pytest.fail(rank[name], pytrace=False)
