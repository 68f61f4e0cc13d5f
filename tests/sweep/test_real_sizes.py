"""What a rank of TP 8 holds of large models, from sparse files that have only their headers."""

import json
import math

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from support import cli

_GEMMA_27B = {"vocab_size": 262208, "hidden_size": 5376, "intermediate_size": 21504}
_GEMMA_27B |= {"num_hidden_layers": 62, "num_attention_heads": 32, "num_key_value_heads": 16}
# The other three are transformers' default configs. The billions of parameters confirm that.
MODELS = {
    "Gemma 3 27B": ("gemma3_text", _GEMMA_27B | {"head_dim": 128}, 27),
    "gpt-oss-120b": ("gpt_oss", {}, 117),
    "DeepSeek-V3": ("deepseek_v3", {}, 671),
    "Qwen3-Next": ("qwen3_next", {}, 80),
}


def write_headers(folder, config):
    """With the names that transformers saves, such as one for each expert. Returns the bytes."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tensors = {k: v for k, v in model.state_dict().items() if k not in model.all_tied_weights_keys}
    header, end = {}, 0
    for name, tensor in revert_weight_conversion(model, tensors).items():
        offsets = [end, end := end + 2 * math.prod(tensor.shape)]
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    config.save_pretrained(folder)
    return end


@pytest.mark.parametrize("name", MODELS)
def test_a_rank_of_eight_holds_little_more_than_an_eighth(name, tmp_path):
    model_type, settings, billions = MODELS[name]
    total = write_headers(tmp_path, AutoConfig.for_model(model_type, **settings))
    result = cli("plan", tmp_path, "--tp", 8, "--dtype", "bfloat16", "--json")
    (tmp_path / "model.safetensors").unlink()  # A backup tool would not know that it is empty.
    assert result.returncode == 0, result.stderr
    assert round(total / 2e9) == billions
    fullest = max(json.loads(result.stdout)["ranks"], key=lambda rank: rank["bytes_held"])
    eighths = 8 * fullest["bytes_held"] / total
    print(f"{name}: {eighths:.3f} eighths, {fullest['bytes_by_split']}")
    assert 1 <= eighths <= 1.2
