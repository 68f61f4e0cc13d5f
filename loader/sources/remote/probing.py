"""Finding the files of a folder that cannot be listed, by asking for the usual names."""

import re
from collections.abc import Callable, Iterable

from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import ByteSource, is_web_page
from shardload.loader.core.jsonfile import read_json
from shardload.loader.core.limits import MAX_INDEX_BYTES
from shardload.loader.core.waiting import REQUESTS_AT_ONCE, in_parallel
from shardload.loader.sources.remote.range_client import Denied, Missing

USUAL_NAMES = (
    *("config.json", "generation_config.json", "model_index.json", "scheduler_config.json"),
    *("hf_quant_config.json", "quantize_config.json", "quant_config.json", "SHA256SUMS"),
    *(
        f"{stem}.{suffix}{index}"
        for stem in ("model", "diffusion_pytorch_model", "pytorch_model")
        for suffix in ("safetensors", "bin")
        for index in ("", ".index.json")
    ),
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin", "expert_cfg.json"),
    *("pytorch_lora_weights.safetensors", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "LICENSE"),
)

_NUMBERED = re.compile(r"(.+-)(\d{1,6})(-of-(\d{1,6})\..+)")
_MAX_NAMES = 4096


def probe(open_file: Callable[[str], ByteSource], named: str | None) -> list[str]:
    """Those that exist of the usual files, of `named`, and of the files that these name.

    Raises the server's refusal if it refuses everything.
    """
    found: dict[str, ByteSource] = {}
    refusals: dict[str, Denied] = {}

    def look(name: str) -> None:
        try:
            file = open_file(name)
        except Denied as refusal:
            refusals[name] = refusal
        except Missing:
            pass
        else:
            if name == named or not is_web_page(file.read(0, 64)):  # Some have a page for all.
                found[name] = file

    asked: set[str] = set()
    names = [*_series(named or ""), *USUAL_NAMES]
    while names := [n for n in dict.fromkeys(names) if n not in asked][: _MAX_NAMES - len(asked)]:
        asked.update(names)
        in_parallel(look, names, REQUESTS_AT_ONCE)
        names = [inner for name in names if name in found for inner in _named_in(name, found[name])]
    if refusals and not found:
        raise refusals.get(named or USUAL_NAMES[0]) or refusals[min(refusals)]
    return list(found)


def _series(name: str) -> list[str]:
    if not (numbered := _NUMBERED.fullmatch(name)):
        return [name] if name else []
    head, number, tail, count = numbered.groups()
    numbers = range(1, min(int(count), _MAX_NAMES // 2) + 1)
    return [name, *(f"{head}{each:0{len(number)}}{tail}" for each in numbers)]


def _named_in(name: str, file: ByteSource) -> Iterable[str]:
    if name != "config.json" and not re.search(r"\.index(\.\w+)?\.json$", name):
        return ()
    try:
        content = read_json(file, MAX_INDEX_BYTES)
    except CheckpointError:
        return ()  # Whoever needs the file reports that.
    shards = content.get("weight_map")
    stated = [
        content.get("transformers_weights"),
        *(shards.values() if isinstance(shards, dict) else ()),
    ]
    return {n for n in stated if isinstance(n, str) and re.fullmatch(r"[^./\\][^/\\]*", n)}
