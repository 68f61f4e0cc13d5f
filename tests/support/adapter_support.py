"""Adapters saved by peft, and its own results to compare with."""

import copy
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardload
from shardload.loader.adapters.prepare import prepare
from support import TOKENS

LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def train(model, folder, *, seed=1, vocabulary=None, **settings):
    """Save a LoRA with random weights for a copy of `model`, and return it, unmerged."""
    pytest.importorskip("peft")
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    model = copy.deepcopy(model)
    settings = {"r": 3, "lora_alpha": 5, "target_modules": LINEARS, **settings}
    with warnings.catch_warnings(action="ignore"):
        if vocabulary:
            model.resize_token_embeddings(vocabulary, mean_resizing=False)
        adapted = get_peft_model(model, LoraConfig(**settings))
        with torch.no_grad():
            for parameter in adapted.parameters():
                if parameter.requires_grad:
                    parameter.add_(0.1 * torch.randn_like(parameter))
        adapted.save_pretrained(folder, save_embedding_layers=True if vocabulary else "auto")
    return adapted.eval()


def logits_of(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor([TOKENS])).logits[0]


def adapted(base, *adapters, **options):
    return prepare(shardload.open_checkpoint(base), adapters, **options)


def edit_tensors(path, change):
    """Rewrite a safetensors file after `change` has had its dict."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors) or tensors, path, {"format": "pt"})


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder
