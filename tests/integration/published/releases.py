"""Published models, rebuilt from their configs and from public listings of their tensors."""

import json
import math
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import tensor_lists as lists
import yaml
from storage_schemes import (
    AWQ,
    BF16,
    DTYPES,
    F32,
    LINEAR,
    MXFP4,
    NESTED_NF4,
    PACKED_INT4,
    fp8,
    fp8_channels,
    modelopt,
)


class _Loader(yaml.SafeLoader):
    def repeated(self, node):
        """Lists, each followed by how often it comes."""
        items = self.construct_sequence(node, deep=True)
        return [x for some, n in zip(items[::2], items[1::2], strict=True) for x in some * n]


_Loader.add_constructor("!repeat", _Loader.repeated)
CONFIGS = yaml.load(Path(__file__).with_name("configs.yaml").read_text(), _Loader)


class Release(NamedTuple):
    config_name: str
    rows: Callable
    counts: tuple[int, int | None] | int
    """The tensors and elements of a listing of the real files, or else the published parameters."""
    skipped: str = "(?!)"
    """The tensors that a load has no use for."""
    quant_algo: str | None = None
    """For ModelOpt's hf_quant_config.json."""

    def config(self, small=False):
        return _sized(CONFIGS[self.config_name], small)

    @property
    def has_small_copy(self):
        stated = CONFIGS[self.config_name]
        return any(part.get("small") for part in (stated, stated.get("vision_config", {})))

    def write_config(self, folder, config):
        name = "config.json" if "model_type" in config else "params.json"
        (folder / name).write_text(json.dumps(config))
        if self.quant_algo:
            stated = {"quant_algo": self.quant_algo, "kv_cache_quant_algo": "FP8"}
            stated |= {"group_size": 16} if self.quant_algo == "NVFP4" else {}
            apart = {"producer": {"name": "modelopt"}, "quantization": stated}
            (folder / "hf_quant_config.json").write_text(json.dumps(apart))

    def write_headers(self, folder):
        """A sparse file. Returns the parts by their names, and the number of parameters."""
        config, parts, parameters = self.config(), {}, 0
        for names, scheme, shape in self.rows(config):
            parameters += len(names) * math.prod(shape)
            for form, part in scheme.parts(shape).items():
                parts |= dict.fromkeys(map(form.format, names), part)
        entries, contents, end = [], [], 0
        for name in sorted(parts, key=lambda name: parts[name].content is None):
            dtype, shape, content, _ = part = parts[name]
            place = f'"data_offsets":[{end},{(end := end + nbytes(part))}]'
            entries.append(f'"{name}":{{"dtype":"{dtype}","shape":{list(shape)},{place}}}')
            contents += [] if content is None else [content.numpy().tobytes()]
        header = f"{{{','.join(entries)}}}".encode()
        stem = "model" if "model_type" in config else "consolidated"
        with open(folder / f"{stem}.safetensors", "wb") as file:
            file.write(struct.pack("<Q", len(header)) + header + b"".join(contents))
            file.truncate(8 + len(header) + end)
        self.write_config(folder, config)
        return parts, parameters


def nbytes(part):
    return math.prod(part.shape) * DTYPES[part.dtype].itemsize


def _sized(stated, small):
    stated = stated | ((stated.get("small") or {}) if small else {})
    return {
        key: _sized(value, small) if isinstance(value, dict) else value
        for key, value in stated.items()
        if key != "small" and (key, value) != ("auto_map", None)
    }


_BLOCKS = fp8("weight_scale_inv")
_SCOUT, _GPT_OSS_120B, _INPUTS = 108_641_793_536, 116_829_156_672, r".*input_scale"
RELEASES = {
    "DeepSeek-V3": Release(
        "deepseek_v3",
        partial(lists.deepseek_like, scheme=_BLOCKS),
        (91_991, 684_531_386_000),
        r"model\.layers\.61\..*",
    ),
    "DeepSeek-V3.2": Release(
        "deepseek_v32",
        partial(lists.deepseek_like, scheme=_BLOCKS, norm=F32),
        (92_425, 685_396_921_376),
        r"model\.layers\.61\..*",
    ),
    "DeepSeek-V4-Flash": Release(
        "deepseek_v4_flash", lists.deepseek_v4, (69_187, 158_069_433_298), r"mtp\..*"
    ),
    "DeepSeek-V4-Pro": Release(
        "deepseek_v4_pro", lists.deepseek_v4, (145_116, 861_608_274_846), r"mtp\..*"
    ),
    "Kimi-K2-Instruct": Release(
        "kimi_k2",
        partial(lists.kimi_k2, scheme=_BLOCKS),
        (139_644, 1_026_470_731_056),
        r".*\.inv_freq",
    ),
    "Kimi-K2.6": Release(
        "kimi_k25", partial(lists.kimi_k25, experts=PACKED_INT4), (208_550, 170_738_182_128)
    ),
    "Kimi-Linear-48B-A3B-Instruct": Release(
        "kimi_linear", lists.kimi_linear, (20_493, 49_122_681_728)
    ),
    "GLM-4.5-FP8": Release(
        "glm_45",
        partial(
            lists.deepseek_like, scheme=(_own := fp8_channels("F32")), own_tables=(LINEAR, _own)
        ),
        (88_543, 358_458_543_424),
        r"model\.layers\.92\..*",
    ),
    "GLM-5.2-FP8": Release(
        "glm_52",
        partial(lists.deepseek_like, scheme=_BLOCKS, own_tables=()),
        (118_629, 753_375_793_584),
        r"model\.layers\.78\..*",
    ),
    "MiniMax-M2.7": Release(
        "minimax_m2", partial(lists.minimax_m2, scheme=_BLOCKS), (96_103, 228_703_644_928)
    ),
    "MiniMax-M3-MXFP8": Release(
        "minimax_m3",
        partial(lists.minimax_m3, scheme=fp8("weight_scale_inv", "U8", (1, 32))),
        (45_838, None),
    ),
    "Qwen2.5-72B-Instruct": Release(
        "qwen25_72b", partial(lists.dense, biases="qkv"), (963, 72_706_203_648)
    ),
    "Qwen3-32B-AWQ": Release(
        "qwen3_32b_awq", partial(lists.dense, scheme=AWQ, head_norm=True), (1_603, 5_731_472_384)
    ),
    "Qwen3-235B-A22B-Instruct-2507-FP8": Release(
        "qwen3_235b",
        partial(lists.qwen_moe, scheme=fp8("weight_scale_inv", "BF16")),
        (73_417, 235_107_904_512),
    ),
    "Qwen3-VL-235B-A22B-Instruct": Release(
        "qwen3_vl", partial(lists.qwen_moe, stacks=-1), (1_388, 235_670_022_896)
    ),
    "Qwen3-Next-80B-A3B-Instruct": Release(
        "qwen3_next", lists.qwen_moe, (75_944, 81_324_862_720), r"mtp\..*"
    ),
    "Qwen3.6-35B-A3B": Release(
        "qwen36", partial(lists.qwen_moe, stacks=1), (1_045, 35_951_822_704), r"mtp\..*"
    ),
    "gemma-4-31B-it": Release("gemma4", lists.gemma4, (1_188, 31_273_088_876)),
    "gpt-oss-20b": Release(
        "gpt_oss_20b", partial(lists.gpt_oss, scheme=MXFP4), (459, 11_956_805_184)
    ),
    "gpt-oss-120b": Release("gpt_oss_120b", partial(lists.gpt_oss, scheme=MXFP4), _GPT_OSS_120B),
    "gpt-oss-120b-unsloth-bnb-4bit": Release(
        "gpt_oss_unsloth", partial(lists.gpt_oss, scheme=NESTED_NF4), _GPT_OSS_120B
    ),
    "Llama-3.1-405B-Instruct-FP8": Release(
        "llama_405b", partial(lists.dense, scheme=fp8_channels("F32")), 405_853_388_800
    ),
    "Llama-4-Scout-17B-16E-Instruct": Release(
        "llama4_scout", partial(lists.llama4, experts=BF16), _SCOUT
    ),
    **{
        f"Llama-4-Scout-17B-16E-Instruct-{name}": Release(
            "llama4_scout",
            partial(lists.llama4, experts=modelopt(bits, stack=True), scheme=modelopt(bits)),
            _SCOUT,
            _INPUTS,
            name,
        )
        for name, bits in (("FP8", 8), ("NVFP4", 4))
    },
    "Llama-4-Maverick-17B-128E-Instruct-FP8": Release(
        "llama4_maverick", partial(lists.llama4, experts=fp8_channels("BF16")), 401_583_781_376
    ),
    "Mixtral-8x22B-v0.1": Release("mixtral_8x22b", lists.dense, 140_620_634_112),
    "Devstral-Small-2507": Release("devstral", lists.consolidated, 23_572_403_200),
}
