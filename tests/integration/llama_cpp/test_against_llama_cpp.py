"""Small random models and vocabularies, of which llama.cpp must make the same as we do."""

import os
import random
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import regex
import torch
from transformers import AutoModelForCausalLM

import shardload
from gguf_conversion import FAMILIES, family_model, general_logits, tensors_of
from gguf_files import write_gguf, write_model
from gguf_vocabularies import TEXTS, byte_level, gemma4, keys_of, sentencepiece, with_tokens
from shardload.loader.formats.gguf.splittings import SPLITTINGS
from shardload.serving.tokenizer import Tokenizer
from support import TOKENS, assert_close, reference_logits

NO_TOKENIZER = {"tokenizer.ggml.model": "none"}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_those_of_llama_cpp_and_of_the_original(family, probe, ranks, tmp_path):
    model = family_model(family)
    path = write_model(tmp_path / "a.gguf", model, keys=NO_TOKENIZER)
    theirs = torch.tensor(probe(path, "logits", *TOKENS))
    # llama.cpp takes Gemma's GELU from a table of float16.
    limit = (5e-3 if "gemma" in family else 5e-5) * theirs.abs().max()
    for ours in ranks.run(3, general_logits, path):
        assert (ours - theirs).abs().max() < limit

    with pytest.warns(UserWarning, match="is a GGUF model, but the output is not"):
        shardload.open_checkpoint(path).save(tmp_path / "out")
    converted, info = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True, attn_implementation="eager"
    )
    assert type(converted) is type(model) and not any(info.values())
    assert_close(reference_logits(converted), reference_logits(model))


PRESETS = [
    *("Q1_0", "TQ1_0", "TQ2_0", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "IQ3_XXS"),
    *(
        "IQ3_XS",
        "IQ3_S",
        "IQ3_M",
        "IQ4_NL",
        "IQ4_XS",
        "Q2_K",
        "Q2_K_S",
        "Q3_K_S",
        "Q3_K_M",
        "Q3_K_L",
    ),
    *("Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M", "Q5_0", "Q5_1", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0"),
    *("MXFP4_MOE", "F16", "BF16"),
]


@pytest.fixture(scope="module")
def unquantized(tmp_path_factory):
    """A file, and the importance matrix that the smallest types need."""
    folder = tmp_path_factory.mktemp("presets")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "head_dim": 32}
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2}
    model = family_model("mixtral", **sizes, **experts, num_hidden_layers=1)
    sums = {}
    for name, value in tensors_of(model).items():
        if value.ndim > 1:
            count = len(value) if value.ndim == 3 else 1
            sums[f"{name}.in_sum2"] = np.ones((count, value.shape[-1]), np.float32)
            sums[f"{name}.counts"] = np.ones((count, 1), np.float32)
    keys = {"imatrix.datasets": ["none"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 1}
    importance = write_gguf(folder / "imatrix.gguf", "imatrix", {}, sums, keys)
    return write_model(folder / "F32.gguf", model, keys=NO_TOKENIZER), importance


@pytest.mark.parametrize("preset", PRESETS)
def test_what_llama_quantize_writes_has_the_values_that_it_reads_back(
    preset, unquantized, tmp_path
):
    program = Path(os.environ["LLAMA_CPP_BIN"], "llama-quantize")
    quantized, floats = tmp_path / "quantized.gguf", tmp_path / "floats.gguf"
    for arguments in (
        ["--imatrix", unquantized[1], unquantized[0], quantized, preset, "1"],
        ["--allow-requantize", quantized, floats, "F32", "1"],
    ):
        subprocess.run([program, *arguments], check=True, capture_output=True)
    assert {each.tensor_type.name for each in gguf.GGUFReader(floats).tensors} == {"F32"}
    ours, theirs = (
        shardload.from_pretrained(path, device="cpu", dtype="float32").state_dict()
        for path in (quantized, floats)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-7, rtol=1e-6)


WORDS = [
    *(
        " ",
        "  ",
        "\n",
        "\n\n",
        "\t",
        "\r\n",
        "Hello",
        "world",
        "'s",
        "'LL",
        "camelCase",
        "123",
        "4",
    ),
    *("56789", "\xbd", "...", "!?", "/", "(", "_a", "$x", "\uff0c", "\u3002", "\u201c", "e\u0301"),
    *(
        "ÉcoleÉté",
        "東京",
        "かな",
        "한국어",
        "हिन्दी",
        "🙂",
        "<|im_end|>",
        "<think>",
        "</s>",
        "<|end|>",
    ),
]
_RANDOM = random.Random(0)
MIXED = [*TEXTS, *("".join(_RANDOM.choices(WORDS, k=6)) for _ in range(300))]
ENDS = dict.fromkeys(("<|end|>", "<end_of_turn>", "<EOT>", "<|file_sep|>", "<|user|>"), 4)
HARMONY = dict.fromkeys(("<|end|>", "<|return|>", "<|call|>", "<|channel|>"), 3)


def assert_same_tokens(probe, folder, vocabulary, family="llama", name="tiny", texts=MIXED):
    model = family_model(family, vocab_size=len(vocabulary["tokens"]))
    path = write_model(folder / "a.gguf", model, keys=keys_of(vocabulary) | {"general.name": name})
    ends, *theirs = probe(path, "tokens", *texts)
    checkpoint = shardload.open_checkpoint(path)
    tokenizer = Tokenizer(checkpoint.folder)
    assert sorted(checkpoint.config["eos_token_id"]) == ends
    assert [tokenizer.encode(text) for text in texts] == theirs


# transformers picks a tokenizer's class by the architecture too.
USERS = {"gpt-4o": "gpt_oss", "deepseek-v3": "deepseek_v3", "deepseek-llm": "deepseek_v2"}
USERS |= {"qwen35": "qwen3_5_text", "glm4": "glm4_moe", "refact": "granite", "tekken": "ministral3"}
USERS |= {"qwen2": "qwen2_moe", "dbrx": "phi3"}


# Older builds of llama.cpp give "pixtral" the pattern of Llama 3.
@pytest.mark.parametrize("splitting", [name for name in SPLITTINGS if name != "pixtral"])
def test_byte_level_tokens_equal_those_of_llama_cpp(splitting, probe, tmp_path):
    vocabulary = byte_level(splitting, MIXED, 2000, add_bos_token=None)
    vocabulary = with_tokens(vocabulary, HARMONY if splitting == "gpt-4o" else ENDS)
    texts = MIXED
    if splitting in ("tekken", "gpt-4o"):  # Older builds also split these at combining marks.
        texts = [text for text in MIXED if not regex.search(r"\p{M}", text)]
    assert_same_tokens(probe, tmp_path, vocabulary, USERS.get(splitting, "llama"), texts=texts)


@pytest.mark.parametrize(
    ("family", "vocabulary", "name"),
    [
        ("phi3", sentencepiece, "Phi-3"),
        ("gemma3_text", lambda: sentencepiece() | {"add_space_prefix": False}, "tiny"),
        ("gemma4_text with experts", gemma4, "tiny"),
    ],
)
def test_pieces_equal_those_of_llama_cpp(family, vocabulary, name, probe, tmp_path):
    assert_same_tokens(probe, tmp_path, with_tokens(vocabulary(), ENDS), family, name)
