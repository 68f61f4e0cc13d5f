"""Layers with many experts, of which vLLM's own loader sees only a sample where that is safe."""

import pytest
import vllm_on_cpu
from vllm.model_executor.layers.quantization.online import fp8
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM, Qwen3MoeModel
from vllm.model_executor.utils import replace_parameter
from vllm.models.hy_v4_flash.common.model import HYV4FlashModelMixin
from vllm.platforms import current_platform
from vllm_loading import compare
from vllm_on_cpu import on_ranks

from engine_models import experts_seen, write_many_experts

SPLIT = {"enable_expert_parallel": True}
REDUNDANT = SPLIT | {"enable_eplb": True, "eplb_config": {"num_redundant_experts": 4}}


def keep_as_they_are(_, layer, *tensors, **named):
    names = ("w13_weight", "w2_weight", "w13_weight_scale_inv", "w2_weight_scale_inv")
    for name, tensor in zip(names, (*tensors, *named.values()), strict=False):
        replace_parameter(layer, name, tensor)


@pytest.mark.parametrize(
    ("scheme", "settings", "seen"),
    [
        (None, {}, 3),
        (None, SPLIT, 4),
        ("fp8 blocks", {}, 3),
        ("fp8 blocks", SPLIT, 4),
        (None, REDUNDANT, 16),
        (None, {"quantization": "fp8_per_block"}, 16),
    ],
    ids=["bfloat16", "split", "fp8", "fp8 split", "redundant", "quantized while loading"],
)
def test_parameters_equal_those_of_the_default_loader(
    tmp_path, monkeypatch, scheme, settings, seen
):
    # Balancing the experts and repacking them need a GPU, but loading them does not.
    monkeypatch.setattr(type(current_platform), "supports_eplb", lambda _: True, raising=False)
    monkeypatch.setattr(fp8._Fp8OnlineMoEBase, "_setup_kernel", keep_as_they_are)
    vllm_on_cpu.import_models()
    folder = write_many_experts(tmp_path / "model", scheme)
    settings = settings | {"dtype": "bfloat16", "tensor_parallel_size": 2}
    assert on_ranks(experts_seen, folder, compare, **settings) == [seen] * 2


@pytest.mark.parametrize(
    "change",
    [
        (Qwen3MoeForCausalLM, "__module__", "another_package"),
        (Qwen3MoeModel, "verify_loaded_parts", HYV4FlashModelMixin.verify_loaded_parts),
    ],
    ids=["not vLLM's", "as HY V4 Flash, which needs a GPU"],
)
def test_a_model_that_may_count_its_experts_gets_them_all(tmp_path, monkeypatch, change):
    monkeypatch.setattr(*change, raising=False)
    vllm_on_cpu.import_models()
    folder = write_many_experts(tmp_path / "model")
    assert on_ranks(experts_seen, folder, compare, dtype="bfloat16") == [16]
