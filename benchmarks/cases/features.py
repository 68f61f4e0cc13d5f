"""What users can call, beside a plain load of as many weights: sources, adapters, models, tools."""

import contextlib
import json
import os
import re
import shutil
import sys
import threading
from collections.abc import Iterator
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file

import shardload
from benchmarks import checkpoints
from benchmarks.case import ROOT, Case, Contender, Files, Target
from benchmarks.cases import commands, common, formats, models, reloading
from benchmarks.cases.commands import python
from benchmarks.cases.common import LORA, SHORT, WITH_TRANSFORMERS, Weights, ours, timed
from benchmarks.cases.loading import write_granite
from benchmarks.checkpoints import Config, write_lora
from benchmarks.run import Run

PLAIN = "plain"
_REPOSITORY, _COMMIT = "local/model", "0" * 40


def write_zero(folder: Path, config: Config, base: Path) -> None:
    """Stage 3 on four ranks, which keep the weights in float32."""
    from transformers import AutoModelForCausalLM

    with mock.patch("sys.path", [*sys.path, str(ROOT / "tests/support")]):
        from zero_saves import save_zero

    save_zero(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), folder, 3, 4)
    shutil.copy(base / "config.json", folder)


def save_rank_file(state: dict[str, torch.Tensor], folder: Path, rank: int, size: int) -> None:
    """As verl does."""
    torch.save(state, folder / f"model_world_size_{size}_rank_{rank}.pt")


def write_hub_cache(folder: Path, config: Config, base: Path) -> None:
    snapshot = folder / f"models--{_REPOSITORY.replace('/', '--')}" / "snapshots" / _COMMIT
    shutil.copytree(base, snapshot, copy_function=os.link)


def write_stacked_lora(folder: Path, config: Config, rank: int = checkpoints.LORA_RANK) -> None:
    """PEFT's `target_parameters`: one pair of factors for all experts of a layer."""
    width, inner = config["hidden_size"], config["moe_intermediate_size"]
    generator, ranks, tensors = torch.Generator().manual_seed(1), rank * config["num_experts"], {}
    for layer in range(config["num_hidden_layers"]):
        module = f"base_model.model.model.layers.{layer}.mlp.experts"
        for name, rows, columns in (
            (f"{module}.base_layer", 2 * inner, width),
            (module, width, inner),
        ):
            for factor, shape in ("A", (ranks, columns)), ("B", (rows, ranks)):
                values = checkpoints.random_weight(shape, generator)
                tensors[f"{name}.lora_{factor}.weight"] = values
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": []}
    settings["target_parameters"] = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    (folder / "adapter_config.json").write_text(json.dumps(settings))


class _Ranges(SimpleHTTPRequestHandler):
    """It sends from the page cache, so that the client's cost shows."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self) -> None:
        path = Path(self.translate_path(self.path))
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if not (wanted and path.is_file()):
            return self.send_error(404)
        size = path.stat().st_size
        first, last = int(wanted[1]), min(int(wanted[2]), size - 1)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{last}/{size}")
        self.send_header("Content-Length", str(last + 1 - first))
        self.end_headers()
        with open(path, "rb") as file:
            self.connection.sendfile(file, first, last + 1 - first)

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def web_server(folders: list[Path]) -> Iterator[str]:
    handler = partial(_Ranges, directory=folders[0].parent)
    with (
        mock.patch.object(ThreadingHTTPServer, "request_queue_size", 128),
        ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def from_the_web(run: Run) -> Weights:
    return common.load_weights(run, source=f"{run.service}/{run.folder.name}/")


def from_the_hub_s_cache(run: Run) -> Weights:
    return common.load_weights(run, source=_REPOSITORY, revision=_COMMIT, cache_dir=run.source)


def into_a_module(run: Run, in_memory: bool = False) -> None:
    """The module is transformers' own, on the meta device."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(run.source)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    source = reloading.in_memory(run) if in_memory else run.source
    with run.timed():
        run.figures["weight_bytes"] = shardload.load_model(model, source, device="cpu").bytes_held


def like_short(name: str, write: Any, **fields: Any) -> Files:
    return Files(name, SHORT.config, write, **fields)


ZERO = like_short("zero", write_zero, base=SHORT)
RANK_FILES = like_short("rank-files", partial(formats.write_dcp, save=save_rank_file), base=SHORT)
HUB_CACHE = like_short("hub", write_hub_cache, base=SHORT)
GRANITE = like_short("granite", write_granite, base=SHORT)
FLUX = like_short("flux", models.write_flux)
FLUX_LORA = like_short("flux-lora", models.write_flux_lora, base=FLUX)
LORA_64 = like_short("lora-64", partial(write_lora, rank=64))
FLOAT32_LORA = like_short("lora-64-float32", partial(write_lora, rank=64, dtype=torch.float32))
DORA = like_short("dora", partial(write_lora, dora=True))
EXPERTS = Files("experts", checkpoints.EXPERTS | {"num_experts": 64})
EXPERT_ADAPTERS = {
    "ESFT, 4 experts of each layer": reloading.swap(4).others[0],
    "a LoRA on each expert": Files("lora", EXPERTS.config, write_lora),
    "a LoRA on the stacked experts": Files("stacked-lora", EXPERTS.config, write_stacked_lora),
}

Row = tuple[Contender, float | None]
"""A contender, and the most that it may take, in times the reference."""


def beside(name: str, source: Files, reference: Contender, *rows: Row, **fields: Any) -> Case:
    contenders = [reference, *(contender for contender, _ in rows)]
    targets = [Target(reference.name, bound, contender=each.name) for each, bound in rows]
    return Case(name, source, contenders, targets, **fields)


unlike = partial(ours, checked=False)
general = partial(unlike, host=WITH_TRANSFORMERS)
in_a_module = partial(Contender, host=WITH_TRANSFORMERS)
TORCH_LOOP = Contender(
    "the same by torch.load(mmap=True) and the plain loop",
    common.copying(lambda run: torch.load(run.source, mmap=True).items()),
    source=formats.TORCH_FILE,
    peer=True,
)
DCP_BY_TORCH = Contender(
    "the same by dcp_to_torch_save, then a load",
    timed(formats.convert_and_load),
    source=formats.DCP,
    peer=True,
    host=WITH_TRANSFORMERS,
)
ADAPTERS: list[Row] = [
    (unlike("a LoRA of rank 16", others=[LORA]), 3),
    (unlike("a LoRA of rank 64", others=[LORA_64]), 4),
    (unlike("a DoRA of rank 16", others=[DORA]), 4),
    (unlike("a LoRA of rank 64 in float32", others=[FLOAT32_LORA]), 4),
    (unlike("two LoRAs of rank 16", others=[LORA, LORA]), None),
    (unlike("a LoRA and a DoRA", others=[LORA, DORA]), None),
]


def verb(name: str, *arguments: str, **fields: Any) -> Contender:
    return python(name, "-m", "shardload", *arguments, **fields)


_FIRST_TOKEN = ["generate", "SOURCE", "--token-ids=1,2,3,4", "--max-tokens=1", "--device=cpu"]
_OF_TRANSFORMERS = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
with torch.no_grad():
    print(int(model(torch.tensor([[1, 2, 3, 4]])).logits[0, -1].argmax()), flush=True)
"""
_CONVERT = ["convert", "SOURCE", "--output", "OUTPUT"]
_MERGE = ["merge", "SOURCE", "--adapter", "OTHER", "--output", "OUTPUT"]

CASES = [
    beside(
        "features, formats and sources",
        SHORT,
        ours(PLAIN),
        (unlike("a cast to float16", {"dtype": "float16"}), 1.2),
        (ours("a torch file", source=formats.TORCH_FILE), None),
        (TORCH_LOOP, None),
        (ours("DCP", source=formats.DCP), 1.5),
        (DCP_BY_TORCH, None),
        (ours("rank files", source=RANK_FILES), None),
        (ours("ZeRO, from float32", source=ZERO), None),
        (Contender("the Hub's cache", timed(from_the_hub_s_cache), source=HUB_CACHE), None),
        (Contender("a web server on loopback", timed(from_the_web)), None),
        around=web_server,
    ),
    beside(
        "features, models",
        SHORT,
        general(PLAIN),
        (general("the general path", source=GRANITE), 1.2),
        (general("GPT-2", source=like_short("gpt2", models.write_gpt2)), 1.3),
        (general("T5", source=like_short("t5", models.write_t5)), None),
        (general("CosyVoice2", source=like_short("cosyvoice", models.write_cosyvoice)), None),
        (general("FLUX", source=FLUX), None),
        (general("FLUX with a LoRA", source=FLUX, others=[FLUX_LORA]), None),
        (in_a_module("load_model", into_a_module), None),
        (in_a_module("load_model, from memory", partial(into_a_module, in_memory=True)), None),
    ),
    beside(
        "features, adapters and reloads",
        SHORT,
        unlike(PLAIN),
        *ADAPTERS,
        (Contender("a whole reload", partial(reloading.reload, force=True)), 1.6),
        (Contender("swapping a LoRA for a DoRA", reloading.reload, others=[LORA, DORA]), None),
    ),
    beside(
        "features, adapters on one rank of TP 3",
        SHORT,
        unlike(PLAIN),
        *((contender, None) for contender, _ in ADAPTERS[1:3]),
        size=3,
    ),
    beside(
        "features, adapters of experts",
        EXPERTS,
        unlike(PLAIN),
        *((unlike(name, others=[files]), None) for name, files in EXPERT_ADAPTERS.items()),
    ),
    beside(
        "commands, to the first token",
        GRANITE,
        python("transformers", "-c", _OF_TRANSFORMERS, "SOURCE", number="token"),
        (verb("our decoder", *_FIRST_TOKEN, number="token", source=SHORT), 0.5),
        (verb("the general path", *_FIRST_TOKEN, number="token"), 0.9),
        warm_up=False,
        spare=None,
    ),
    beside(
        "commands, tools",
        SHORT,
        commands.COPY,
        (verb("convert", *_CONVERT), 2),
        (verb("convert to float16", *_CONVERT, "--dtype=float16"), 2),
        (verb("convert a torch file", *_CONVERT, source=formats.TORCH_FILE), 2),
        (verb("merge a LoRA of rank 64", *_MERGE, others=[LORA_64]), 6),
        (verb("verify", "verify", "SOURCE"), None),
        (verb("inspect", "inspect", "SOURCE"), None),
        (verb("load", "load", "SOURCE", "--device=cpu"), None),
        warm_up=False,
        small_too=True,
    ),
]
