"""Small copies of published models, with random values, against transformers on their floats."""

import pytest
import torch
import transformers
from releases import RELEASES
from storage_schemes import DTYPES

import shardload
from packed_models import save_tensors
from support import TOKENS


def random_part(name, part):
    dtype = DTYPES[part.dtype]
    if part.content is not None:
        return part.content
    if part.size:
        scale = part.size * 2 ** (2 * torch.rand(part.shape) - 1)
        is_byte = dtype == torch.uint8
        return scale.to(torch.float8_e8m0fnu).view(dtype) if is_byte else scale.to(dtype)
    if dtype == torch.int64:  # A table of experts for each token.
        return torch.rand(part.shape[0], 4).argsort()[:, : part.shape[1]]
    if not dtype.is_floating_point:
        return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, part.shape).to(dtype)
    centre = name.endswith(("norm.weight", "scalar"))
    return (centre + torch.randn(part.shape) * (2 if dtype.itemsize == 1 else 0.1)).to(dtype)


def as_transformers_names(floats, config):
    """For the arrangements that transformers does not load itself."""
    if config["model_type"] not in ("gpt_oss", "llama4"):
        return floats
    stacks = {}
    for name in [name for name in floats if name.partition(".experts.")[2].count(".")]:
        prefix, _, rest = name.partition(".experts.")
        first, second, kind = rest.split(".")
        part = first.removesuffix("s") if second.isdigit() else second
        stack = f"{prefix}.experts.{part}{'_bias' * (kind == 'bias')}"
        stacks.setdefault(stack, []).append(floats.pop(name).t())
    floats |= {name: torch.stack(experts) for name, experts in stacks.items()}
    for name in [name for name in stacks if name.endswith(".gate_proj")]:
        halves = floats.pop(name), floats.pop(name.replace("gate_proj", "up_proj"))
        floats[name.replace("gate_proj", "gate_up_proj")] = torch.cat(halves, -1)
    return {name.replace("router.linear.", "router."): tensor for name, tensor in floats.items()}


def for_floats(config):
    """As transformers takes it without the checkpoint's code."""
    dropped = ("quantization_config", "auto_map", "_attn_implementation")
    kept = {key: value for key, value in config.items() if key not in dropped}
    kept |= {"model_type": "deepseek_v3"} if kept.get("model_type") == "kimi_k2" else {}
    return {key: for_floats(v) if key.endswith("_config") and v else v for key, v in kept.items()}


def logits_on_rank(group, folder, quantized):
    model = shardload.from_pretrained(
        folder, group=group, device="cpu", dtype="float32", quantized=quantized
    )
    with torch.no_grad():
        if isinstance(model, transformers.PreTrainedModel):
            return model(input_ids=torch.tensor([TOKENS])).logits[0]
        return model(torch.tensor(TOKENS))


@pytest.mark.parametrize("name", [name for name in RELEASES if RELEASES[name].has_small_copy])
def test_a_small_copy_gives_the_logits_of_its_floats(name, tmp_path, ranks):
    torch.manual_seed(0)
    release = RELEASES[name]
    config, stored, floats = release.config(small=True), {}, {}
    for modules, scheme, shape in release.rows(config):
        for module in modules:
            parts = {form.format(module): part for form, part in scheme.parts(shape).items()}
            stored |= (own := {name: random_part(name, part) for name, part in parts.items()})
            floats[scheme.name.format(module)] = scheme.values(shape, *own.values())
    release.write_config(folder := save_tensors(tmp_path / "release", stored), config)

    save_tensors(tmp_path / "floats", as_transformers_names(floats, config), for_floats(config))
    auto = "AutoModelForImageTextToText" if "vision_config" in config else "AutoModelForCausalLM"
    reference, info = getattr(transformers, auto).from_pretrained(
        tmp_path / "floats", dtype=torch.float32, output_loading_info=True
    )
    assert not info["missing_keys"]
    with torch.no_grad():
        expected = reference(input_ids=torch.tensor([TOKENS])).logits[0]
    results = ranks.run(3, logits_on_rank, folder, "dequantize")
    if stored.keys() != floats.keys():
        results += ranks.run(2, logits_on_rank, folder, "packed")
    for logits in results:
        assert (logits - expected).abs().max() <= 1e-4 * expected.abs().max()
