"""SGLang's own models and loaders on the CPU, without its scheduler and kernels.

Import this before SGLang, transformers and torch: it sets their environment.
"""

import contextlib
import importlib
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3] / "build/sglang"))  # From `make test-sglang`.
sys.path.append(str(Path(__file__).parents[2] / "support"))
os.environ.update(
    SGLANG_HOST_IP="127.0.0.1",  # Without it, SGLang asks the network for its own address.
    SGLANG_USE_CPU_ENGINE="1",
    # With such a package, SGLang does not import all of its models at once.
    SGLANG_EXTERNAL_MODEL_PACKAGE="sglang.srt.plugins",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    TORCHDYNAMO_DISABLE="1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
)

from forks import in_children
from stand_ins import stand_in_for

stand_in_for("torchvision", "sgl_kernel", "IPython")

from sglang.srt import runtime_context  # noqa: E402
from sglang.srt.configs.device_config import DeviceConfig  # noqa: E402
from sglang.srt.configs.model_config import ModelConfig  # noqa: E402
from sglang.srt.distributed import bootstrap  # noqa: E402
from sglang.srt.model_loader.loader import resolve_model_shared_experts  # noqa: E402
from sglang.srt.models.registry import ModelRegistry  # noqa: E402
from sglang.srt.plugins import load_plugins  # noqa: E402
from sglang.srt.server_args import prepare_server_args  # noqa: E402

CPU = DeviceConfig("cpu")
# These need SGLang's compiled kernels.
bootstrap._bind_threads_if_cpu = bootstrap._init_cpu_threads_env = lambda **_: None
load_plugins()


def import_models(*modules):
    for name in modules:
        entry = importlib.import_module(f"sglang.srt.models.{name}").EntryClass
        for model_class in entry if isinstance(entry, list) else [entry]:
            ModelRegistry.models[model_class.__name__] = model_class


def on_ranks(function, model, *arguments, size=1, stages=1, flags=()):
    """`function(model_config, *arguments)` on each rank of a server with these flags."""
    flags = ["--model-path", str(model), "--tp-size", str(size), "--pp-size", str(stages), *flags]
    flags += ["--device", "cpu", "--host", "127.0.0.1", "--skip-tokenizer-init"]
    with tempfile.TemporaryDirectory() as folder:
        shared = function, arguments, flags, f"file://{folder}/rendezvous"
        return in_children(_as_rank, *((rank, *shared) for rank in range(size * stages)))


@contextlib.contextmanager
def building(model_config, load_config):
    """The scope in which SGLang builds and loads a model."""
    shared_experts = resolve_model_shared_experts(model_config, load_config)
    with runtime_context.get_model().override(shared_experts=shared_experts):
        yield


def _as_rank(rank, function, arguments, flags, rendezvous):
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = rendezvous
    server_args = prepare_server_args(flags)
    ranks = runtime_context.SpawnRanks(world_rank=rank, gpu_id=rank)
    runtime_context.publish(server_args, role="scheduler", ranks=ranks)
    model_config = ModelConfig.from_server_args(server_args)
    bootstrap.init_parallel_runtime(server_args=server_args, device="cpu", dist_port=0)
    bootstrap.init_layer_runtime(model_config=model_config)
    return function(model_config, *arguments)
