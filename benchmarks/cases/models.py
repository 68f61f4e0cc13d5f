"""Random checkpoints of other models than Llama, each with about as many weights as the config's.

The shapes are those of the libraries' own classes.
"""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks import checkpoints
from benchmarks.checkpoints import Config


def _weights_of(build: Callable[[], torch.nn.Module]) -> tuple[torch.nn.Module, dict]:
    with torch.device("meta"):
        model = build()
    generator = torch.Generator().manual_seed(0)
    parameters = model.named_parameters()
    return model, {name: checkpoints.random_weight(p.shape, generator) for name, p in parameters}


def _write_with_transformers(folder: Path, kind: str, **settings: object) -> None:
    import transformers

    kind = getattr(transformers, kind)
    config = kind.config_class(architectures=[kind.__name__], dtype="bfloat16", **settings)
    save_file(_weights_of(lambda: kind(config))[1], folder / "model.safetensors")
    config.save_pretrained(folder)


def write_gpt2(folder: Path, config: Config) -> None:
    """Its linear layers are stored transposed."""
    sizes = {"n_embd": config["hidden_size"], "n_layer": config["num_hidden_layers"] * 11 // 8}
    tokens = {"vocab_size": config["vocab_size"], "bos_token_id": 0, "eos_token_id": 0}
    _write_with_transformers(folder, "GPT2LMHeadModel", n_head=32, **sizes, **tokens)


def write_t5(folder: Path, config: Config) -> None:
    width, layers = config["hidden_size"], config["num_hidden_layers"] // 2
    sizes = {"d_model": width, "d_ff": width * 7 // 2, "d_kv": width // 32, "num_heads": 32}
    sizes |= {"num_layers": layers, "vocab_size": config["vocab_size"]}
    _write_with_transformers(
        folder, "T5ForConditionalGeneration", feed_forward_proj="gated-gelu", **sizes
    )


def write_flux(folder: Path, config: Config) -> None:
    """The transformer, which has most of a pipeline's weights."""
    from diffusers import FluxTransformer2DModel

    width, layers = config["hidden_size"], config["num_hidden_layers"]
    sizes = {"num_layers": max(1, layers // 4), "num_single_layers": layers // 2 + 1}
    sizes |= {"num_attention_heads": width // 128, "joint_attention_dim": width}
    model, tensors = _weights_of(lambda: FluxTransformer2DModel(**sizes))
    save_file(tensors, folder / "diffusion_pytorch_model.safetensors")
    model.save_config(folder)


def write_flux_lora(folder: Path, config: Config, base: Path) -> None:
    """As diffusers saves one, for the attention and the MLP of every block."""
    from safetensors import safe_open

    generator, tensors, rank = torch.Generator().manual_seed(1), {}, checkpoints.LORA_RANK
    with safe_open(base / "diffusion_pytorch_model.safetensors", "pt") as file:
        for name in file.keys():  # noqa: SIM118
            shape = file.get_slice(name).get_shape()
            if "blocks." in name and "norm" not in name and len(shape) == 2:
                module = f"transformer.{name.removesuffix('.weight')}"
                for factor, size in ("A", (rank, shape[1])), ("B", (shape[0], rank)):
                    values = checkpoints.random_weight(size, generator)
                    tensors[f"{module}.lora_{factor}.weight"] = values
    save_file(tensors, folder / "pytorch_lora_weights.safetensors")


def write_cosyvoice(folder: Path, config: Config) -> None:
    """CosyVoice2's speech model, whose three tables are joined as it loads."""
    width, rows = config["hidden_size"], config["vocab_size"] // 2
    shapes = {f"llm.model.{name}": shape for name, shape in checkpoints.tensor_shapes(config)}
    for name, shape in list(shapes.items()):
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            shapes[name.replace(".weight", ".bias")] = shape[:1]
    shapes |= dict.fromkeys(("speech_embedding.weight", "llm_decoder.weight"), (rows, width))
    shapes |= {"llm_decoder.bias": (rows,), "llm_embedding.weight": (2, width)}
    generator = torch.Generator().manual_seed(0)
    tensors = {name: checkpoints.random_weight(shape, generator) for name, shape in shapes.items()}
    torch.save(tensors, folder / "llm.pt")
    (text_model := folder / "CosyVoice-BlankEN").mkdir()
    qwen2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
    (text_model / "config.json").write_text(json.dumps(config | qwen2))
