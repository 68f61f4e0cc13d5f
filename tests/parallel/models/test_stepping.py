"""`generate` on transformers' own models, against transformers' own loop."""

import pytest

import shardload
from shrunk_models import shrunk_model
from stepped_models import CONFIGS, reference_tokens, stepped_model

PROMPT = [5, 0, 17, 99, 250, 31, 8]  # Longer than the windows, and with a padding token.


@pytest.mark.parametrize("kind", CONFIGS)
def test_greedy_tokens_are_those_of_transformers(kind):
    model = stepped_model(kind)
    expected = reference_tokens(model, PROMPT, 8)
    assert len(set(expected)) > 1
    model.generation_config.update(use_cache=False, cache_implementation=None)
    assert shardload.generate(model, PROMPT, max_tokens=8).token_ids == expected


def test_a_model_whose_language_model_generates_for_it():
    model = shrunk_model("kosmos-2", "image-text")
    assert shardload.generate(model, PROMPT[:4], max_tokens=4).token_ids == reference_tokens(
        model, PROMPT[:4], 4
    )


def test_a_model_that_needs_an_image_says_so():
    with pytest.raises(shardload.CheckpointError, match="if it needs an image"):
        shardload.generate(shrunk_model("blip-2", "image-text"), [1, 2])


def test_the_prompt_is_computed_once():
    model, lengths = stepped_model("gpt2"), []
    model.generation_config.use_cache = False  # As training leaves it.
    model.transformer.wte.register_forward_hook(lambda _, ids, __: lengths.append(ids[0].numel()))
    shardload.generate(model, PROMPT, max_tokens=3)
    assert lengths == [len(PROMPT), 1, 1]
