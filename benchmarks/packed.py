"""4-bit weights kept packed, beside the same model in bfloat16: the load, and then a token.

All loads are warm. The first token of a packed model includes arranging its weights for torch's
kernels, so it is given by itself.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

import shardload
from benchmarks.checkpoints import DENSE, Config, tensor_shapes, write_checkpoint
from benchmarks.machine import touched_memory

_GROUP = 128
_TOKENS = 4


def write_gptq(folder: Path, config: Config) -> Path:
    """Random codes. As in published models, the embedding and the head are not quantized."""
    generator, tensors = torch.Generator().manual_seed(0), {}

    def words(*shape: int) -> torch.Tensor:
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, generator=generator)

    for name, shape in tensor_shapes(config):
        if not name.endswith("_proj.weight"):
            tensors[name] = (torch.rand(shape, generator=generator) * 0.06 - 0.03).bfloat16()
            continue
        layer, (rows, columns) = name.removesuffix(".weight"), shape
        scales = (1 + torch.rand(columns // _GROUP, rows, generator=generator)) / 400
        tensors[f"{layer}.qweight"] = words(columns // 8, rows)
        tensors[f"{layer}.qzeros"] = torch.full((len(scales), rows // 8), 0x77777777).int()
        tensors[f"{layer}.scales"] = scales.half()
        tensors[f"{layer}.g_idx"] = (torch.arange(columns) // _GROUP).int()
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    stated = {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "sym": True}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))
    return folder


def seconds_for_tokens(model: torch.nn.Module) -> list[float]:
    times = []
    with torch.inference_mode():
        for token in range(1 + _TOKENS):
            start = time.perf_counter()
            model(torch.tensor([token]))
            times.append(time.perf_counter() - start)
    return times


def compare(sources: dict[str, tuple[Path, dict[str, str]]], repeats: int) -> None:
    loads = {name: [] for name in sources}
    lines, largest = {}, 0
    for repeat in range(repeats + 1):
        for name, (source, options) in sources.items():
            touched_memory(largest)
            start = time.perf_counter()
            model = shardload.from_pretrained(source, device="cpu", **options)
            loads[name].append(time.perf_counter() - start)
            largest = max(largest, held := model.load_report.bytes_held)
            if repeat == repeats:
                first, *later = seconds_for_tokens(model)
                token = statistics.median(later)
                lines[name] = (
                    f"{held / 1e9:5.2f} GB  first token {first:5.2f} s, then {token:.3f} s"
                )
            del model
    medians = {name: statistics.median(times[1:]) for name, times in loads.items()}
    for name, seconds in medians.items():
        print(f"{name:26} {seconds:6.3f} s  {medians['bfloat16'] / seconds:5.2f}x  {lines[name]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=DENSE["num_hidden_layers"])
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    config = DENSE | {"num_hidden_layers": arguments.layers}
    with tempfile.TemporaryDirectory() as scratch:
        gptq, packed = write_gptq(Path(scratch, "gptq"), config), {"quantized": "packed"}
        sources = {
            "bfloat16": (write_checkpoint(Path(scratch, "dense"), config), {}),
            "GPTQ, packed": (gptq, packed),
            "GPTQ, packed, in float16": (gptq, packed | {"dtype": "float16"}),
            "GPTQ, dequantized": (gptq, {"quantized": "dequantize"}),
        }
        compare(sources, arguments.repeats)


if __name__ == "__main__":
    main()
