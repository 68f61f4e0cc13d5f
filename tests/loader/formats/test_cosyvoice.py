"""A tiny CosyVoice2 folder, against transformers' Qwen2 fed as CosyVoice feeds it."""

import json
import shutil

import pytest
import torch
from torch import nn

import shardload
from doc_blocks import run_doc
from shardload import CheckpointError
from support import assert_close, cli, our_logits, randomise, tiny_model

SPEECH = 11  # With the end of speech.
TEXT_TOKENS, SPEECH_TOKENS = [5, 0, 36, 17], [9, 0, 3]
PROMPT = [SPEECH, *(SPEECH + 2 + token for token in TEXT_TOKENS), SPEECH + 1, *SPEECH_TOKENS]


class Upstream(nn.Module):
    def __init__(self):
        super().__init__()
        self.llm = nn.ModuleDict({"model": tiny_model("qwen2", tie_word_embeddings=True)})
        width = self.llm.model.config.hidden_size
        self.llm_embedding = nn.Embedding(2, width)
        self.speech_embedding = nn.Embedding(SPEECH + 2, width)
        self.llm_decoder = nn.Linear(width, SPEECH + 2)

    @torch.no_grad()
    def forward(self, speech):
        qwen, (start, task) = self.llm.model.model, self.llm_embedding.weight.split(1)
        text = qwen.embed_tokens(torch.tensor(TEXT_TOKENS))
        inputs = torch.cat([start, text, task, self.speech_embedding(torch.tensor(speech))])
        return self.llm_decoder(qwen(inputs_embeds=inputs[None]).last_hidden_state[0])[:, :SPEECH]

    def greedy(self, count):
        new = []
        while len(new) < count and SPEECH - 1 not in new:
            new.append(int(self(SPEECH_TOKENS + new)[-1].argmax()))
        return new


@pytest.fixture(scope="module")
def upstream():
    return randomise(Upstream(), seed=3)


@pytest.fixture
def folder(upstream, tmp_path):
    folder = tmp_path / "CosyVoice2-0.5B"
    text_model = tiny_model("qwen2", seed=9, tie_word_embeddings=True, eos_token_id=1)
    text_model.save_pretrained(folder / "CosyVoice-BlankEN")
    (folder / "CosyVoice-BlankEN" / "vocab.json").write_text("{}")
    (folder / "config.json").write_text("{}")
    torch.save({**upstream.state_dict(), "epoch": 1, "step": 20}, folder / "llm.pt")
    for name in ("flow.pt", "hift.pt"):
        torch.save({"weight": torch.ones(1)}, folder / name)
    return folder


def change(folder, changes):
    tensors = torch.load(folder / "llm.pt") | changes
    torch.save({k: v for k, v in tensors.items() if v is not None}, folder / "llm.pt")


@pytest.mark.parametrize("size", [1, 2, 3])
def test_logits(size, folder, upstream, ranks):
    for logits in ranks.run(size, our_logits, str(folder), PROMPT):
        assert_close(logits, upstream(SPEECH_TOKENS))


def test_the_documented_lines(folder, upstream):
    given = {"text_tokens": TEXT_TOKENS, "speech_tokens": SPEECH_TOKENS}
    names = run_doc("guides/cosyvoice.md", "Generating speech tokens", folder.parent, **given)
    assert names["prompt"] == PROMPT and names["speech"] == upstream.greedy(8)
    report = names["model"].load_report
    assert {"llm.model.lm_head.weight", "epoch"} < report.skipped.keys()
    assert report.ignored_files.keys() == {"flow.pt", "hift.pt"}
    assert report.bytes_read == report.bytes_held


def test_the_command_line_stops_at_the_end_of_speech(folder, upstream):
    bias = upstream.llm_decoder.bias.detach().clone()
    bias[SPEECH - 1 :] = torch.tensor([50.0, 99, 99])  # The streaming rows can never be chosen.
    change(folder, {"llm_decoder.bias": bias})
    result = cli("generate", folder, "--token-ids", ",".join(map(str, PROMPT)), "--json")
    assert json.loads(result.stdout)["token_ids"] == [SPEECH - 1]
    # The tokenizer's ids are not those of the merged embedding.
    assert "give token ids" in cli("generate", folder, "--prompt", "hello").stderr


def test_a_fine_tuned_file_of_row_slices_and_its_conversion(folder, upstream, tmp_path):
    merged = torch.cat([upstream.llm_embedding.weight, upstream.speech_embedding.weight]).detach()
    slices = {"llm_embedding.weight": merged[:2], "speech_embedding.weight": merged[2:]}
    change(folder, {**slices, "llm.model.lm_head.weight": None})
    tuned = (folder / "llm.pt").rename(folder / "epoch_5_whole.pt")
    for flags in ([], ["--overwrite"]):
        assert cli("convert", tuned, "--output", tmp_path / "out", *flags).returncode == 0
    assert (tmp_path / "out" / "CosyVoice-BlankEN" / "vocab.json").exists()
    for source in (tuned, tmp_path / "out"):
        assert_close(our_logits(None, source, PROMPT), upstream(SPEECH_TOKENS))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"llm_embedding.weight": None, "llm_decoder.bias": None}, "CosyVoice3"),
        ({"llm_decoder.bias": None}, "'llm_decoder.bias' is missing"),
        ({"llm_decoder.bias": torch.ones(SPEECH + 5)}, r"has the shape \[16\], not \[13\]"),
        ({"llm.model.model.norm.weight": None}, "norm.weight' is missing"),
        ({"spk_embed_affine_layer.weight": torch.ones(1)}, "has no place"),
    ],
)
def test_other_models_are_refused(changes, cause, folder):
    change(folder, changes)
    with pytest.raises(CheckpointError, match=cause):
        shardload.from_pretrained(folder)


def test_a_missing_config_is_named(folder):
    shutil.rmtree(folder / "CosyVoice-BlankEN")
    with pytest.raises(CheckpointError, match=r"CosyVoice-BlankEN/config\.json is not beside it"):
        shardload.from_pretrained(folder)
