"""CosyVoice2's speech LLM: a Qwen2 decoder with one embedding for speech, task and text tokens.

With S speech tokens, the last of which ends speech, the ids are: speech 0 to S - 1, start S,
task S + 1, and text token t at S + 2 + t. The head predicts speech tokens only.
"""

import dataclasses

from shardload.loader.core.checkpoint import Checkpoint, derived
from shardload.loader.core.errors import CheckpointError, quote, refuse_if
from shardload.loader.core.report import Note
from shardload.loader.formats.families import COSYVOICE_TEXT_MODEL
from shardload.parallel.models import BuildOptions
from shardload.parallel.models.decoder import CausalLM
from shardload.parallel.models.decoder_config import read_decoder_config

_SPEECH, _TASKS = "speech_embedding.weight", "llm_embedding.weight"
_TEXT = "llm.model.model.embed_tokens.weight"
_HEAD, _HEAD_BIAS = "llm_decoder.weight", "llm_decoder.bias"
_TEXT_HEAD = "llm.model.lm_head.weight"
_STREAMING_ROWS = 2  # The speech table and the head end with rows that only streaming uses.
_TASK_ROWS = 2


class SpeechLM(CausalLM):
    @property
    def start_token(self) -> int:
        return self.config.output_size

    @property
    def task_token(self) -> int:
        return self.start_token + 1

    @property
    def text_offset(self) -> int:
        """Add it to the ids of the text tokenizer."""
        return self.start_token + _TASK_ROWS

    def adapt_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        return as_decoder(checkpoint) if _SPEECH in checkpoint else checkpoint


def build(checkpoint: Checkpoint, options: BuildOptions) -> SpeechLM:
    speech_tokens = _count_speech_tokens(checkpoint)
    stated = checkpoint.config or {}
    if "num_attention_heads" not in stated:
        raise CheckpointError(
            f"{checkpoint.source} is a CosyVoice2 speech model, but "
            f"{COSYVOICE_TEXT_MODEL}/config.json is not beside it; "
            "copy that folder from the release"
        )
    rows = speech_tokens + _TASK_ROWS + checkpoint[_TEXT].shape[0]
    text_model = checkpoint.with_config({**stated, "model_type": "qwen2", "vocab_size": rows})
    config = dataclasses.replace(
        read_decoder_config(text_model), output_size=speech_tokens, head_bias=True, tied=False
    )
    return SpeechLM(config, frozenset({speech_tokens - 1}), options)


def as_decoder(checkpoint: Checkpoint) -> Checkpoint:
    """The tensors of llm.pt, as a Qwen2 model with an untied head that has a bias names them."""
    count = _count_speech_tokens(checkpoint)
    cut = {name: checkpoint[name].narrow(0, 0, count) for name in (_SPEECH, _HEAD, _HEAD_BIAS)}
    notes = [Note("skipped", name, f"rows from {count} on serve streaming only") for name in cut]
    notes.append(Note("skipped", _TEXT_HEAD, "the text head, which the speech model does not use"))
    tensors = {name: value for name, value in checkpoint.items() if name != _TEXT_HEAD} | cut
    return (
        derived(checkpoint, tensors, (note for note in notes if note.name in checkpoint))
        .join("model.embed_tokens.weight", [_SPEECH, _TASKS, _TEXT])
        .rename({"llm.model.model": "model", "llm_decoder": "lm_head"})
    )


def _count_speech_tokens(checkpoint: Checkpoint) -> int:
    """A slice of a wrong tensor could have the right shape, so the whole ones are checked."""
    heading = f"{checkpoint.source} is not a CosyVoice2 speech model"
    if _SPEECH in checkpoint and _TASKS not in checkpoint and _HEAD_BIAS not in checkpoint:
        raise CheckpointError(f"{heading}: it looks like CosyVoice3, which is not supported")
    names = (_SPEECH, _TASKS, _TEXT, _HEAD, _HEAD_BIAS)
    refuse_if([f"{quote(name)} is missing" for name in names if name not in checkpoint], heading)
    speech, text = checkpoint[_SPEECH].shape, checkpoint[_TEXT].shape
    if len(speech) != 2 or len(text) != 2 or speech[0] <= _STREAMING_ROWS:
        raise CheckpointError(f"{heading}: its embeddings are {list(speech)} and {list(text)}")
    rows, width = speech
    shapes = {
        _TASKS: (_TASK_ROWS, width),
        _TEXT: (text[0], width),
        _HEAD: speech,
        _HEAD_BIAS: (rows,),
    }
    refuse_if(
        [
            f"{quote(name)} has the shape {list(checkpoint[name].shape)}, not {list(shape)}"
            for name, shape in shapes.items()
            if checkpoint[name].shape != shape
        ],
        heading,
    )
    return rows - _STREAMING_ROWS
