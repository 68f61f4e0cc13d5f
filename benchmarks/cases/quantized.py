"""Quantized models beside the plain one of as many weights: dequantized, and packed."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from benchmarks import checkpoints, schemes
from benchmarks.case import Case, Contender, Files, Target
from benchmarks.cases.common import SHORT, load_model, ours
from benchmarks.checkpoints import Config
from benchmarks.run import Run

PLAIN = "plain"
LATER_TOKENS = "later_tokens_seconds"
MAIN = ("block FP8", "NVFP4", "GGUF Q4_K", "AWQ", "GPTQ")
_OTHERS = ("GPTQ, reordered in groups of 32", "MXFP4", "int4", "int8", "NF4", "GGUF Q8_0")


def files_of(scheme: str, config: Config = SHORT.config) -> Files:
    name = "-".join(scheme.lower().replace(",", "").split())
    if scheme.startswith("GGUF"):
        write = partial(schemes.write_gguf, kind=scheme.split()[1])
        return Files(name, config, write, file="model.gguf")
    return Files(name, config, schemes.SCHEMES[scheme].write)


def _needs(scheme: str) -> list[str]:
    return ["gguf"] if scheme.startswith("GGUF") else []  # To write the file.


def next_token(model: Any, token: int) -> int:
    """Reading the result waits for the device."""
    with torch.inference_mode():
        return int(model(torch.tensor([token], device=next(model.parameters()).device)).argmax())


def with_tokens(run: Run, **options: str) -> None:
    with run.timed():
        model = load_model(run, **options)
        next_token(model, 0)
    if (device := next(model.parameters()).device).type == "cuda":
        from benchmarks import internals

        internals.wait_for_triton(device)
        next_token(model, 0)  # Any kernel that has not begun to compile does so now.
    start = time.perf_counter()
    for token in range(1, 5):
        next_token(model, token)
    run.figures[LATER_TOKENS] = time.perf_counter() - start
    run.figures["weight_bytes"] = model.load_report.bytes_held


def dequantized(
    name: str, names: Sequence[str], bound: float | None, plain: Files = SHORT, **fields: Any
) -> Case:
    options, contenders = {"quantized": "dequantize"}, [ours(PLAIN, checked=False)]
    for each in names:
        source = files_of(each, plain.config)
        contenders.append(ours(each, options, source=source, checked=False, needs=_needs(each)))
    targets = [Target(PLAIN, bound, contender=each) for each in names]
    targets += [Target(None, 128e6, contender=each, figure="extra_bytes") for each in names]
    return Case(f"quantized, {name}", plain, contenders, targets, **fields)


def packed_contenders(
    names: Sequence[str], config: Config, dtype: str | None = None
) -> list[Contender]:
    options = {"dtype": dtype} if dtype else {}
    contenders = [Contender(PLAIN, partial(with_tokens, **options))]
    for each in names:
        run = partial(with_tokens, quantized="packed", **options)
        contenders.append(Contender(each, run, source=files_of(each, config), needs=_needs(each)))
    return contenders


def packed_targets(names: Sequence[str], bounded: bool = True) -> list[Target]:
    """For the load with its first token, and for four later tokens."""
    return [
        Target(PLAIN, bound if bounded else None, contender=each, figure=figure)
        for figure, bound in (("seconds", 2), (LATER_TOKENS, 2.5))
        for each in names
    ]


def packed(name: str, names: Sequence[str], dtype: str | None = None, bounded: bool = True) -> Case:
    contenders = packed_contenders(names, SHORT.config, dtype)
    return Case(f"quantized, {name}", SHORT, contenders, packed_targets(names, bounded))


_EXPERTS = checkpoints.EXPERTS | {"num_experts": 32, "moe_intermediate_size": 256}
CASES = [
    dequantized("dequantized", MAIN, 1.5),
    dequantized("dequantized on one rank of TP 3", MAIN, None, size=3),
    dequantized("other schemes dequantized", _OTHERS, None),
    dequantized("experts dequantized", ("block FP8", "int4"), None, Files("experts", _EXPERTS)),
    packed("packed", MAIN),
    packed("packed in float16", MAIN, "float16"),
    packed("other schemes packed", _OTHERS, bounded=False),
]
