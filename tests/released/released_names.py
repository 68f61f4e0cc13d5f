"""What the README and the docs of release d64966c offer. Entries may be added, but none may go."""

OPEN_KEYWORDS = {
    "variant": None,
    "key": None,
    "prefix": None,
    "ignore": None,
    "revision": None,
    "cache_dir": None,
    "token": None,
    "local_files_only": True,
    "headers_only": False,
}
"""Every call that takes a source takes these. The values change nothing for a local folder."""

PLACEMENT = ("group", "dtype", "device")

CALLS = {
    "shardload": [
        "Adapter(source, scale=1.0, *, alpha=None, config=None, revision=None)",
        "Checkpoint.select(self, prefix)",
        "Checkpoint.ignore(self, *patterns)",
        "Checkpoint.rename(self, renaming)",
        "Checkpoint.overlay(self, other, *, allow_new=False)",
        "Checkpoint.resize_vocab(self, size, *, names=(), keep=None)",
        "Checkpoint.join(self, name, parts)",
        "Checkpoint.with_config(self, config)",
        "Checkpoint.save(self, output, *, dtype=None, max_shard_bytes=None, overwrite=False)",
        "ParallelGroup(rank, size)",
        "ParallelGroup.from_env()",
        "ParallelGroup.from_process_group(process_group)",
        "from_pretrained(source, *, group=None, device='auto', dtype='auto', adapters=(),"
        " expert_parallel=False, progress=None)",
        "generate(model, token_ids, *, max_tokens=64, temperature=0, top_p=1, seed=None)",
        "load_model(model, source, *, adapters=(), group=None, device=None, allow_missing=(),"
        " progress=None)",
        "mark_trainable(model, config)",
        "open_checkpoint(source)",
        "reload(model, source, *, adapters=(), group=None, force=False, progress=None)",
    ],
    "shardload.loader.reload": [
        "stage_reload(model, source, *, adapters=(), group=None, force=False, progress=None)",
    ],
    "shardload.parallel": [
        "ColumnParallelLinear(input_size, output_size, bias=False, *, rows=None)",
        "MergedColumnParallelLinear(input_size, output_sizes, bias=False, *, rows=None)",
        "ParallelExperts(num_experts, hidden_size, intermediate_size, *, expert_parallel=False)",
        "ParallelGroup(rank, size)",
        "ParallelLMHead(num_embeddings, embedding_dim, bias=False)",
        "QKVParallelLinear(hidden_size, head_size, total_num_heads, total_num_kv_heads=None,"
        " bias=False)",
        "ReplicatedLinear(input_size, output_size, bias=False)",
        "RowParallelLinear(input_size, output_size, bias=False, *, columns=None)",
        "VocabParallelEmbedding(num_embeddings, embedding_dim)",
    ],
    "shardload.parallel.models.cosyvoice": ["as_decoder(checkpoint)"],
    "shardload.parallel.models.swap": [
        "attributes(**values)",
        "build_on_meta(construct, dtype, source)",
        "column(rows=None)",
        "embedding()",
        "lm_head()",
        "row(*columns)",
        "swap_layers(model, table, group)",
        "transformers_config(config_class, stated, source, also=())",
    ],
    "shardload.parallel.splits": [
        "scaled(items, width)",
        "split_heads(heads, kv_heads, size, rank)",
    ],
}

OTHER_NAMES = {
    "shardload": ["CheckpointError", "LoadReport"],
    "shardload.cli": ["main"],
    "shardload.loader.adapters.edits": [
        *("Delta", "Edit", "LowRank", "NewRows", "Replacement", "Translation"),
    ],
    "shardload.parallel.models.text": ["TextModel"],
    "shardload.serving.vllm.plugin": ["register"],
}

REPORT_ATTRIBUTES = (
    "bytes_read bytes_held seconds backends skipped renamed cast ignored_files warnings"
)

_OPEN = "--revision --variant --key --prefix --ignore --json"
_LOAD = f"{_OPEN} --tp --expert-parallel --device=auto --dtype=auto --adapter --verify"
FLAGS = {
    "convert": f"{_OPEN} --output --dtype=auto --rename --vocab-size --base --allow-new --config"
    " --max-shard-size=5GB --overwrite",
    "doctor": "--device=auto --json",
    "generate": f"{_LOAD} --prompt --token-ids --raw --max-tokens=64 --temperature=0.0"
    " --top-p=1.0 --seed",
    "inspect": f"{_OPEN} --all",
    "load": f"{_LOAD} --trace",
    "merge": "--output --adapter --lora-alpha --lora-config --revision --variant --key"
    " --overwrite --json",
    "plan": f"{_OPEN} --tp --rank --gpu-memory --expert-parallel --dtype=auto --adapter",
    "serve": f"{_LOAD} --host=127.0.0.1 --port=8000 --name --served-model-name --tokenizer"
    " --cache-tokens=32768 --max-context --max-batch=64 --max-queue=256"
    " --max-body-bytes=2000000 --drain-seconds=25.0",
    "verify": _OPEN,
}
"""With their defaults."""


def _below(path, keys):
    return " ".join(f"{path}.{key}" for key in keys.split())


_NOTES = _below("notes", "kind name reason")
_REPORT = "source rank ranks device bytes_read bytes_held seconds backends notes"
JSON_KEYS = {
    "convert": f"output files {_NOTES}",
    "doctor": "versions devices device backends.transfer backends.attention "
    + _below("self_test", "passed tensors wrong"),
    "generate": "token_ids logprobs text finish_reason",
    "inspect": f"source model_type quantization parameters bytes metadata {_NOTES} "
    "files.path files.bytes tensors.*.dtype tensors.*.shape",
    "load": f"source ranks.seconds.start {_below('ranks', f'{_REPORT} {_NOTES}')}",
    "merge": f"output files untouched {_NOTES} "
    + _below("changes", "name shape changed largest relative"),
    "plan": "source dtype tp tp_sizes smallest_fitting_tp missing unexpected problems undecided "
    f"{_NOTES} {_below('ranks', 'rank bytes_read bytes_held')}",
    "verify": "ok source tensors_scanned problems warnings unchecked "
    + _below("files", "path bytes digests matches"),
}
"""A path leads through every item of a list, and `*` through every value of an object."""

_SAMPLING = {
    "model": "tiny",
    "max_tokens": 2,
    "temperature": 1,
    "top_p": 1,
    "seed": 0,
    "stop": ["never"],
    "stream": False,
    "stream_options": {"include_usage": True},
    "user": "someone",
    "n": 1,
}
_CHAT = [{"role": role, "content": "a"} for role in ("system", "developer", "assistant", "user")]
_ANSWER = "id object created model choices.index choices.finish_reason " + _below(
    "usage", "prompt_tokens completion_tokens total_tokens"
)
ROUTES = {
    "/health": (None, "status"),
    "/v1/models": (None, "object data.id"),
    "/v1/completions": ({**_SAMPLING, "prompt": "a"}, f"{_ANSWER} choices.text"),
    "/v1/chat/completions": (
        {**_SAMPLING, "messages": _CHAT, "max_completion_tokens": 2},
        f"{_ANSWER} choices.message.role choices.message.content",
    ),
    "/admin/reload": (
        {"source": None, "adapters": [], "revision": None},
        f"source adapters {_below('report', _REPORT)}",
    ),
}
"""A body with all fields that each takes, and the keys of its answer."""

METRICS = {
    "load_seconds": ["phase"],
    "load_bytes": [],
    "requests_total": ["outcome"],
    "http_errors_total": ["status"],
    "prompt_tokens_total": [],
    "generated_tokens_total": [],
    "reloads_total": ["outcome"],
    "open_requests": [],
    "free_cache_tokens": [],
}

EXTRAS = {"all", "diffusers", "flash-attn", "serving"}
MAKE_TARGETS = "demo test test-kernels test-install test-vllm test-gpu lint format bench"
BENCHMARKS = "gpu merge reload serve torch_files vllm_load"
