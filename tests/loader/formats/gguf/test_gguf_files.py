"""Finding a model's GGUF files, and refusing those that are damaged or mean something else."""

import json
import random
import shutil
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch

import shardload
from gguf_files import quantized_as, random_blocks, write_gguf, write_model
from shardload import CheckpointError, open_checkpoint
from shardload.loader.core import errors
from shardload.loader.core.files import InMemory
from shardload.loader.formats.gguf.header import read_header
from support import cli, tiny_model

DOWN = "model.layers.1.mlp.down_proj.weight"
VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "llama-bpe",
    "tokenizer.ggml.tokens": ["<s>", "<|eot_id|>", "a", "b", "ab", "é"],
    "tokenizer.ggml.token_type": [3, 3, 1, 1, 1, 1],
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.chat_template": "{{ bos_token }}",
}


@pytest.fixture(scope="module")
def model():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    return tiny_model("llama", **sizes, num_key_value_heads=2)


@pytest.fixture
def write(model, tmp_path):
    def write(name="tiny.gguf", kind="Q8_0", **changes):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        return write_model(tmp_path / name, model, quantized_as(kind), **changes)

    return write


def contents(source, **options):
    checkpoint = open_checkpoint(source, **options)
    return checkpoint.config, {name: value.read().tolist() for name, value in checkpoint.items()}


def quantization(source, **options):
    return open_checkpoint(source, **options).export.quantization


@pytest.mark.parametrize("options", [{}, {"small_first_shard": True}])
def test_split_files_open_from_any_of_them_or_their_folder(write, tmp_path, options):
    expected = contents(write())
    write("split/tiny.gguf", split_max_tensors=8, **options)
    files = sorted((tmp_path / "split").iterdir())
    assert len(files) > 2
    for source in (files[0], files[-1], tmp_path / "split"):
        assert contents(source) == expected
    files[1].rename(tmp_path / "part.gguf")
    with pytest.raises(CheckpointError, match=f"'{files[1].name}' is missing"):
        open_checkpoint(files[0])
    with pytest.raises(CheckpointError, match="is not one whole GGUF model"):
        open_checkpoint(tmp_path / "part.gguf")


def test_the_content_tells_the_format_and_the_alignment_is_followed(write, tmp_path):
    expected = contents(write())
    assert contents(write("blobs/sha256-0123", keys={"general.alignment": 256})) == expected


def test_a_folder_with_several_models_lists_them(write, tmp_path):
    write("tiny-Q8_0.gguf", split_max_tensors=12)
    (tmp_path / "mmproj-F16.gguf").write_bytes(b"an image encoder")
    (tmp_path / "config.json").write_text("of another model, and damaged")
    assert quantization(tmp_path) == "GGUF Q8_0"
    write("tiny.Q4_0.gguf", "Q4_0")
    listed = r"several models.*\n  - 'tiny-Q8_0-00001-of-00002.gguf'\n  - 'tiny.Q4_0.gguf'$"
    with pytest.raises(CheckpointError, match=listed):
        open_checkpoint(tmp_path)
    assert quantization(tmp_path, variant="q4_0") == "GGUF Q4_0"
    assert quantization(tmp_path, variant="Q8_0") == "GGUF Q8_0"
    with pytest.raises(CheckpointError, match="has no variant 'Q6_K'"):
        open_checkpoint(tmp_path, variant="Q6_K")


def test_other_weights_in_the_folder_come_first(write, llama):
    shutil.copy(write(), llama / "model.gguf")
    (llama / "model.safetensors").rename(llama / "model.fp16.safetensors")
    assert [file.path.name for file in open_checkpoint(llama).files] == ["model.fp16.safetensors"]


def test_only_the_named_model_is_downloaded_from_the_hub(write, hub, tmp_path, monkeypatch):
    write("repo/tiny-Q4_0.gguf", "Q4_0", keys=VOCABULARY)
    write("repo/tiny-Q4_1.gguf", "Q4_1")
    write("repo/Q8_0/tiny.gguf", split_max_tensors=12)
    for name in ("config.json", "tokenizer.json", "LICENSE"):
        (tmp_path / "repo" / name).write_text("{}")
    hub.push("owner/tiny", tmp_path / "repo")
    with pytest.raises(CheckpointError, match=r"several models.*\n.*Q4_0.*\n.*Q4_1"):
        open_checkpoint("owner/tiny")
    with pytest.raises(CheckpointError, match=r"has no file 'a.gguf'; it has 'Q8_0/tiny-00001"):
        open_checkpoint("owner/tiny/a.gguf")
    assert cli("inspect", "owner/tiny/tiny-Q4_1.gguf").returncode == 0
    assert all(download.ranged for download in hub.downloads)
    hub.downloads.clear()

    assert cli("generate", "owner/tiny/tiny-Q4_0.gguf", "--prompt", "ab").returncode == 0
    split = "https://huggingface.co/owner/tiny/blob/main/Q8_0/tiny-00001-of-00002.gguf"
    assert quantization(split) == "GGUF Q8_0"
    assert sorted(download.name for download in hub.downloads) == [
        "Q8_0/tiny-00001-of-00002.gguf",
        "Q8_0/tiny-00002-of-00002.gguf",
        "tiny-Q4_0.gguf",
    ]
    assert "matches" in cli("verify", "owner/tiny/tiny-Q4_0.gguf").stdout
    assert quantization("owner/tiny/tiny-Q4_0.gguf", local_files_only=True) == "GGUF Q4_0"

    hub.requests.clear()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match="does not exist"):
        open_checkpoint("repo/Q8_0/mistyped.gguf")
    assert not hub.requests


def test_split_files_in_a_bucket_answer_as_local_ones(write, store, tmp_path):
    write("split/tiny.gguf", split_max_tensors=12, keys=VOCABULARY)
    sources = (
        tmp_path / "split",
        store.push("run", tmp_path / "split") + "/tiny-00002-of-00002.gguf",
    )
    local, remote = (cli("generate", each, "--prompt", "ab", "--json") for each in sources)
    assert remote.returncode == 0, remote.stderr
    assert json.loads(remote.stdout)["token_ids"] == json.loads(local.stdout)["token_ids"]


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": {"general.architecture": "mamba"}}, "architecture 'mamba'; supported are"),
        ({"keys": {"general.type": "adapter"}}, "of the type 'adapter'"),
        ({"settings": {"block_count": None}}, "'block_count' is missing"),
        ({"settings": {"attention.head_count_kv": [2, 1]}}, "is an array of 2 numbers"),
        ({"settings": {"expert_group_count": 2}}, "_count' is 2; this setting is not supp"),
        ({"settings": {"rope.scaling.attn_factor": 0.5}}, "supported only with LongRoPE"),
        ({"keys": {"prism.hadamard.version": 1}}, "rotated by Hadamard matrices"),
        ({"settings": {"attention.causal": False}}, "'attention.causal' is False"),
        ({"settings": {"rope.dimension_count": 4}}, "must be the size of a head, 8"),
        ({"settings": {"rope.scaling.type": "longrope"}}, "'longrope'; supported are"),
        ({"settings": {"feed_forward_length": 96}}, r"ffn_down.weight' is \[32, 64\], and not"),
        ({"settings": {"attention.head_count_kv": 4}}, r"attn_k.weight' is \[16, 32\], and not"),
        ({"tensors": {"token_embd.weight": None}}, "'token_embd.weight' is missing"),
        ({"tensors": {"blk.1.attn_v.weight": None}}, "layers.1.self_attn.v_proj.weight"),
        ({"tensors": {"blk.0.attn_sinks.weight": zeros(4)}}, "blk.0.attn_sinks.weight"),
        ({"tensors": {"rope_freqs.weight": zeros(3)}}, r"must be F32 \[4\]"),
        ({"tensors": {"rope_freqs.weight": np.float32([1, 3, 2, 8])}}, "the way of Llama 3"),
        ({"tensors": {"x": ("Q8_K", np.zeros((1, 292), np.uint8))}}, "'x' is Q8_K"),
        ({"keys": VOCABULARY | {"tokenizer.ggml.eos_token_id": 6}}, "one of the 6 tokens"),
        ({"keys": VOCABULARY | {"tokenizer.ggml.token_type": [1]}}, "a number for each of the 6"),
        ({"keys": VOCABULARY | {"tokenizer.ggml.merges": None}}, "'merges' is missing"),
        ({"keys": {"tokenizer.ggml.tokens": ["a"] * 38}}, "1 to 37 strings"),
    ],
)
def test_what_cannot_be_loaded_faithfully_is_refused_by_name(write, changes, message):
    with pytest.raises(CheckpointError, match=message):
        shardload.from_pretrained(write(**changes), device="cpu")


def test_a_setting_that_llama_cpp_ignores_is_ignored_with_a_warning(write):
    expected = contents(write())
    path = write(settings={"logit_scale": 0.5, "attention.head_count_kv": [2, 2], "unknown": 0})
    assert contents(path) == expected
    [warning] = [note for note in open_checkpoint(path).notes if note.kind == "warning"]
    assert "'logit_scale' is 0.5; it is ignored" in warning.reason


def patched(data, after, skip, layout, *values):
    """With other numbers `skip` bytes behind the text `after`."""
    place = data.index(after) + len(after) + skip
    return data[:place] + struct.pack(layout, *values) + data[place + struct.calcsize(layout) :]


NAME = b"blk.1.ffn_down.weight"  # Then come its 2 dimensions, their sizes, its type and offset.


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-40], "is truncated: it has .* and 'output.weight' ends at"),
        (lambda data: data[:300], "runs past the file's end"),
        (lambda data: data + bytes(32), "32 bytes at the file's end belong to no tensor"),
        (lambda data: bytes(4) + data[4:], "does not begin as a GGUF file does"),
        (lambda data: patched(data, b"GGUF", 0, "<I", 1), "is GGUF of version 1"),
        (lambda data: patched(data, b"GGUF", 0, ">I", 3), "is big-endian GGUF"),
        (lambda data: patched(data, b"GGUF", 4, "<Q", 2**40), "tensors; the limit is 100,000"),
        (lambda data: patched(data, b"GGUF", 12, "<Q", 10_001), "keys; the limit is 10,000"),
        (lambda data: patched(data, b".tokens", 8, "<Q", 2**62), "strings than the limit of"),
        (lambda data: patched(data, b".tokens", 16, "<Q", 2**64 - 1), "runs past the file's end"),
        (lambda data: patched(data, b".tokens", 4, "<I", 9), "neither numbers nor strings"),
        (lambda data: patched(data, NAME, 4, "<Q", 48), "48 values, which are not whole Q8_0"),
        (lambda data: patched(data, NAME, 20, "<I", 2), "does not begin where the data before"),
        (lambda data: patched(data, NAME, 20, "<I", 99), "is of the unknown type 99"),
        (lambda data: data.replace(NAME, b"blk.0.ffn_down.weight"), "lists .* twice"),
        (lambda data: data.replace(b"ggml.merges", b"ggml.tokens"), "key .* twice"),
    ],
)
def test_a_damaged_file_is_refused_by_name(write, damage, message):
    path = write(keys=VOCABULARY)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(path)


def test_a_header_past_the_limit_is_refused_unread(write):
    path = write(keys=VOCABULARY)
    path.write_bytes(patched(path.read_bytes(), b"chat_template", 4, "<Q", errors.MAX_HEADER_BYTES))
    with path.open("r+b") as file:
        file.truncate(2 * errors.MAX_HEADER_BYTES)
    with pytest.raises(CheckpointError, match="more bytes than the limit of 100,000,000"):
        open_checkpoint(path)


def test_mutated_headers_open_or_are_refused(write):
    path = write(keys=VOCABULARY, tensors={"rope_freqs.weight": np.ones(4, np.float32)})
    original, generator = path.read_bytes(), random.Random(0)
    header_bytes = gguf.GGUFReader(path).data_offset
    numbers = [0, 1, 2, 3, 8, 9, 12, 32, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
    outcomes = {"opened": 0, "refused": 0}
    for _ in range(1000):
        data = bytearray(original)
        for _ in range(generator.choice((1, 1, 2))):
            place = generator.randrange(header_bytes // generator.choice((1, 2)))
            number = generator.choice(numbers).to_bytes(8, "little")
            new = generator.choice((generator.randbytes(1), number[:1], number[:4], number, b""))
            data[place : place + (len(new) or 1)] = new
        path.write_bytes(data)
        try:
            checkpoint = open_checkpoint(path)
            for name in checkpoint.folder.names():
                checkpoint.folder.file(name)
        except CheckpointError:
            outcomes["refused"] += 1
            continue
        outcomes["opened"] += 1
        parts = [part for value in checkpoint.values() for part in value.stored_parts()]
        assert all(part.offset + part.span <= len(data) for part in parts)
    assert min(outcomes.values()) > 50


def test_a_large_vocabulary_takes_few_reads(tmp_path):
    tokens = [f"token number {index}" for index in range(150_000)]
    keys = {"tokenizer.ggml.tokens": tokens, "after": 7}
    tensors = {"x": ("Q4_K", random_blocks("Q4_K", (2, 256)))}
    data = write_gguf(tmp_path / "a.gguf", "llama", {}, tensors, keys).read_bytes()
    reads = []

    class Counted(InMemory):
        def read(self, offset, length):
            reads.append(length)
            return super().read(offset, length)

    header = read_header(Counted("a.gguf", memoryview(data)))
    assert len(reads) <= 3 and header.values["after"] == 7
    assert header.values["tokenizer.ggml.tokens"].decoded() == tokens
    assert header.values["tokenizer.ggml.tokens"].find("token number 149999") == 149_999


def test_opening_and_verifying_import_no_torch(write):
    script = (
        "import sys, shardload; from shardload.loader.tools.verify import verify;"
        "verify(shardload.open_checkpoint(sys.argv[1])).require_whole();"
        "assert not {'torch', 'transformers', 'tokenizers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, write(keys=VOCABULARY)], check=True)


def test_quantized_weights_come_as_bfloat16_unless_another_dtype_is_asked_for(write):
    path = write()
    checkpoint = open_checkpoint(path)
    assert checkpoint[DOWN].dtype is torch.bfloat16 and checkpoint.config["dtype"] == "bfloat16"
    assert (
        shardload.from_pretrained(path, device="cpu")
        .load_report.cast[DOWN]
        .startswith("dequantized from Q8_0")
    )


def test_a_quantized_vector_loads(write):
    blocks = random_blocks("Q8_0", (32,))
    value = open_checkpoint(write(tensors={"output_norm.weight": ("Q8_0", blocks)}))
    expected = torch.from_numpy(gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0))
    assert torch.equal(value["model.norm.weight"].read(), expected.bfloat16())
