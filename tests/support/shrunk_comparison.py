"""Comparing a shrunk model on several ranks with what transformers computes on one."""

from dataclasses import replace

import torch

import shardload
from shrunk_models import NEW_TOKENS, PROMPT, greedy_tokens, image_inputs

_REFERENCE = "reference.pickle"


@torch.no_grad()
def save_with_reference(model, folder):
    """Saves the model in `folder / "model"`, and transformers' results beside it."""
    prompts = {"text": {"input_ids": torch.tensor([PROMPT])}}
    if with_image := image_inputs(model):
        prompts["image"] = with_image
    logits = {kind: model(**inputs, use_cache=False).logits for kind, inputs in prompts.items()}
    if not all(each.isfinite().all() and each.std() > 0 for each in logits.values()):
        raise ValueError("its logits are constant or not finite")
    reference = {"prompts": prompts, "logits": logits, "tokens": greedy_tokens(model)}
    model.save_pretrained(folder / "model")
    torch.save(reference, folder / _REFERENCE)


def read_reference(folder):
    return torch.load(folder / _REFERENCE)


def compare_on_rank(group, folder, **options):
    """For `ranks.run`. Raises an AssertionError for a wrong result, and returns the report."""
    reference = read_reference(folder)
    model = shardload.from_pretrained(folder / "model", group=group, device="cpu", **options)
    with torch.no_grad():
        logits = {kind: _logits(model, inputs) for kind, inputs in reference["prompts"].items()}
    model.text_limits = replace(model.text_limits, stop_tokens=frozenset())
    tokens = shardload.generate(
        model, PROMPT, max_tokens=NEW_TOKENS, generation_config=False
    ).token_ids
    # Only now, since a rank that left early would keep the others waiting.
    for kind, expected in reference["logits"].items():
        tolerance = 1e-4 * float(expected.abs().max())
        torch.testing.assert_close(logits[kind], expected, atol=tolerance, rtol=0)
    assert tokens == reference["tokens"], f"{tokens} is not {reference['tokens']}"
    return model.load_report


def _logits(model, inputs):
    if hasattr(model, "can_generate"):
        return model(**inputs, use_cache=False).logits
    return model(inputs["input_ids"])  # Our own decoder.
