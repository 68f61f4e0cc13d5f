"""Tiny checkpoints with sizes that vLLM accepts, and ways to change them."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from support import edit_json, tiny_model

SIZES = {
    "vocab_size": 100,  # vLLM pads it.
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,  # Two ranks share it.
    "head_dim": 32,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def write_model(folder, model_type, **settings):
    model = tiny_model(model_type, **SIZES | settings)
    model.save_pretrained(folder)
    return model


def changed(original, folder, tensors, **config):
    """A copy of a checkpoint with other tensors and settings. None removes a tensor."""
    shutil.copytree(original, folder)
    weights = load_file(original / "model.safetensors") | tensors
    save_file({n: t for n, t in weights.items() if t is not None}, folder / "model.safetensors")
    edit_json(folder / "config.json", **config)
    return folder


def write_lora(folder, model, modules):
    """A PEFT adapter of rank 2 and alpha 4. Returns what it adds to each weight."""
    folder.mkdir()
    tensors, deltas = {}, {}
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in modules:
            rows, columns = module.weight.shape
            down, up = torch.randn(2, columns) / 4, torch.randn(rows, 2) / 4
            tensors[f"base_model.model.{name}.lora_A.weight"] = down
            tensors[f"base_model.model.{name}.lora_B.weight"] = up
            deltas[f"{name}.weight"] = 2 * up @ down
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text("{}")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": modules}
    edit_json(folder / "adapter_config.json", **config)
    return deltas
