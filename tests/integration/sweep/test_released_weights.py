"""Released checkpoints give the weights that transformers gives."""

import pytest
import torch
import transformers

import shardload

RELEASED = {
    "openai-community/gpt2": "GPT2LMHeadModel",
    "EleutherAI/pythia-70m": "GPTNeoXForCausalLM",
    "google-bert/bert-base-uncased": "BertModel",
    "google/vit-base-patch16-224": "ViTForImageClassification",
    "facebook/dinov2-small": "Dinov2Model",
    "openai/whisper-tiny": "WhisperForConditionalGeneration",
    "facebook/wav2vec2-base-960h": "Wav2Vec2ForCTC",
}


@pytest.mark.hub
@pytest.mark.parametrize("name", RELEASED)
def test_equal_weights(name):
    model, info = getattr(transformers, RELEASED[name]).from_pretrained(
        name, output_loading_info=True
    )
    own = {key: t for key, t in model.state_dict().items() if key not in info["missing_keys"]}
    expected = {key: tensor.clone() for key, tensor in own.items()}
    for tensor in model.parameters():
        tensor.data = torch.full_like(tensor, torch.nan)  # transformers' own memory maps the file.
    report = shardload.load_model(model, name)
    loaded = model.state_dict()
    assert all(torch.equal(loaded[key], tensor) for key, tensor in expected.items())
    assert set(info["missing_keys"]) <= report.skipped.keys()
