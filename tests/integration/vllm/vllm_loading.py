"""Building and filling vLLM's models on its ranks."""

import copy

import torch
from vllm.config import VllmConfig
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.model_loader import get_model_loader

from engine_models import assert_same, overwrite, state_of

# vLLM builds these only where it could run them, but loading runs nothing.
(fp8,) = (kernel for name, kernel in vars(linear).items() if name.startswith("CPUFp8Block"))
fp8.is_supported = lambda *_: (True, None)
fp8.process_weights_after_loading = lambda *_: None
for experts in (cpu_moe.CPUExpertsMxfp4, cpu_moe.CPUExpertsInt4, cpu_moe.CPUExpertsInt8):
    experts.is_supported_config = staticmethod(lambda *_: (True, None))
torch.ops._C.gelu_new = torch.ops._C.gelu_quick = None
VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda _: []


def loader_for(config, load_format, **options):
    load_config = copy.copy(config.load_config)
    load_config.load_format, load_config.model_loader_extra_config = load_format, options
    return get_model_loader(load_config)


def filled(config, load_format="shardload", source=None, prepare=None, **options):
    """The model, or its draft model if it has one.

    vLLM's later repacking needs kernels that this wheel lacks.
    """
    loader = loader_for(config, load_format, **options)
    draft = config.speculative_config
    model_config = copy.copy(draft.draft_model_config if draft else config.model_config)
    model_config.model = str(source or model_config.model)
    config.compilation_config.static_forward_context.clear()
    model = loader.create_model(config, model_config)
    overwrite(model)
    if prepare:
        prepare(model)
    loader.load_weights(model, model_config)
    return model


def loaded(*arguments, **options):
    return state_of(filled(*arguments, **options))


def compare(config, source=None):
    default = loaded(config, "auto")
    assert_same(loaded(config, source=source), default)
