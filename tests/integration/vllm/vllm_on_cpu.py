"""A real vLLM on the CPU. Import this before vLLM and torch: it sets their environment."""

import contextlib
import importlib
import math
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "support"))
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    TORCHDYNAMO_DISABLE="1",  # Even in eager mode, two ranks would compile C++ for minutes.
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    OMP_NUM_THREADS="1",
)

import cpu_shim  # noqa: F401
import torch
from vllm import LLM, EngineArgs, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    init_distributed_environment,
)
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.executor import multiproc_executor

from forks import in_children
from stand_ins import stand_in_for

SETTINGS = {
    "skip_tokenizer_init": True,
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 64 << 20,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}
PROMPT = [5, 17, 3, 60, 9]

stand_in_for("torchvision")  # PyPI has no build of it for torch without CUDA.
# vLLM imports itself anew in a subprocess to look at each architecture, only to spare CUDA.
registry._run_in_subprocess = lambda function: function()
# Its workers would each import it again too.
multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")


def import_models():
    """Import once what each fork would."""
    for name in ("qwen3", "qwen3_moe", "mistral", "transformers"):
        importlib.import_module(f"vllm.model_executor.models.{name}")
    importlib.import_module("vllm.v1.worker.cpu_worker")


def on_ranks(function, model, *arguments, replicas=1, **settings):
    """`function(vllm_config, *arguments)` on each of vLLM's ranks, which have no engine."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = (settings.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline"))
        ranks = range(math.prod(sizes) * replicas)
        shared = len(ranks), function, arguments, model, settings, f"file://{folder}/rendezvous"
        return in_children(_as_rank, *((rank, *shared) for rank in ranks))


def reference_tokens(model):
    tokens = model.generate(torch.tensor([PROMPT]), max_new_tokens=6, do_sample=False)
    return tokens[0, len(PROMPT) :].tolist()


def greedy(model, settings):
    """Six tokens from vLLM's engine, and whether its Transformers back end made them."""
    llm = LLM(str(model), **SETTINGS | settings)
    try:
        sampling = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
        (result,) = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
        return list(result.outputs[0].token_ids), llm.model_config.using_transformers_backend()
    finally:
        llm.llm_engine.engine_core.shutdown()


@contextlib.contextmanager
def configured(model, **settings):
    """vLLM's config for a model. Ranks can go from one model to the next with it."""
    config = EngineArgs(str(model), **SETTINGS | settings).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        yield config


def _as_rank(rank, world_size, function, arguments, model, settings, rendezvous):
    with configured(model, **settings) as config:
        sizes = config.parallel_config
        init_distributed_environment(world_size, rank, rendezvous, rank, "gloo")
        ensure_model_parallel_initialized(sizes.tensor_parallel_size, sizes.pipeline_parallel_size)
        try:
            return function(config, *arguments)
        finally:
            destroy_model_parallel()  # It frees shared memory, which a fork's exit does not.


if __name__ == "__main__":  # vLLM's own command line. Its processes import this file again.
    from vllm.entrypoints.cli.main import main

    main()
