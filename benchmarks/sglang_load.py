"""Weight-loading time inside SGLang, on the CPU: its default loader beside ours.

Run it after `make test-sglang`, which installs SGLang:
.venv/bin/python -m benchmarks.sglang_load
"""

import sys
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parent.parent / "tests/integration/sglang"))

import sglang_on_cpu

# isort: split
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.model_loader import get_model_loader
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_parallel

from benchmarks import inside_engines
from benchmarks.inside_engines import DEFAULT, LOAD_FORMATS, Seconds

# As in vLLM, the time is that of filling the parameters, without repacking them.
DefaultModelLoader.postprocess_weights = staticmethod(lambda *_: None)


def measure(config: Any, warm: bool, repeats: int) -> Seconds:
    loaders = {name: get_model_loader(LoadConfig(f), config) for name, f in LOAD_FORMATS.items()}
    arguments = {"model_config": config, "device_config": sglang_on_cpu.CPU}

    def load(contender: str) -> None:
        loaders[contender].load_weights(model=model, **arguments)

    with sglang_on_cpu.building(config, LoadConfig()):
        model = loaders[DEFAULT].construct_model(**arguments)
        group = get_parallel().tp_group
        return inside_engines.take_turns(load, model, config.model_path, group, warm, repeats)


def main() -> None:
    arguments = inside_engines.parse_arguments("sglang_load", __doc__)
    sglang_on_cpu.import_models("llama", "qwen3_moe")

    def on_ranks(folder: Path, size: int, warm: bool) -> list[Seconds]:
        flags = ["--log-level", "error"]
        return sglang_on_cpu.on_ranks(
            measure, folder, warm, arguments.repeats, size=size, flags=flags
        )

    inside_engines.run_cases(arguments, on_ranks)


if __name__ == "__main__":
    main()
