"""Surgery equals the same steps on real tensors, and reads nothing until a load."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import shardload
from shardload import CheckpointError, ParallelGroup, open_checkpoint
from shardload.parallel import VocabParallelEmbedding
from support import cli, tiny_model
from torch_files import assert_holds, save


@pytest.fixture
def stored(tmp_path):
    def store(tensors, name="w.pt"):
        return open_checkpoint(save(tensors, tmp_path / name))

    return store


def table(rows, first=0, dtype=torch.float32):
    return torch.arange(first, first + rows * 3).reshape(rows, 3).to(dtype)


NAMES = ["vae.w", "vae.loss.w", "vae2.w", "ref_model.vae.w", "ref_model.head.w"]
PARTS = {name: table(2, 10 * number) for number, name in enumerate(NAMES)}


@pytest.mark.parametrize("prefix", ["vae", "vae."])
def test_a_prefix_is_anchored(prefix, stored):
    selected = stored(PARTS).select(prefix)
    assert_holds(selected, {"w": PARTS["vae.w"], "loss.w": PARTS["vae.loss.w"]})
    assert {note.name for note in selected.notes if note.kind == "skipped"} == set(NAMES[2:])


def test_an_absent_prefix_is_refused_with_those_there_are(stored):
    with pytest.raises(CheckpointError, match=r"start with 'ref_model\.head\.', 'vae\.', 'vae2\.'"):
        stored(PARTS).select("head")


def test_ignore_takes_names_prefixes_and_globs(stored):
    checkpoint = stored(PARTS)
    assert list(checkpoint.ignore("vae", "*.head.*", "absent.")) == ["vae2.w", "ref_model.vae.w"]
    assert list(checkpoint.ignore(["vae", "vae2"], "*.head.*")) == ["ref_model.vae.w"]
    for pattern in ("loss", "vae.loss.", ["loss.w"]):
        assert list(open_checkpoint(checkpoint, prefix="vae", ignore=pattern)) == ["w"]


def test_rename(stored):
    checkpoint = stored(PARTS)
    renamed = checkpoint.rename({"vae": "a", "vae.loss.": "b", "ref_model": "", "": "top"})
    assert_holds(
        renamed,
        dict(zip(["a.w", "b.w", "top.vae2.w", "vae.w", "head.w"], PARTS.values(), strict=True)),
    )
    assert list(checkpoint.rename(lambda n: n.upper() if "2" in n else None)) == ["VAE2.W"]
    with pytest.raises(CheckpointError, match=r"'vae\.w' and 'ref_model\.vae\.w' both become"):
        checkpoint.rename({"ref_model": ""})
    with pytest.raises(CheckpointError, match=r"'vea\.w' is not in .*nearest name is 'vae\.w'"):
        checkpoint.rename({"vea.w": "w"})


def test_an_overlay_replaces_a_tensor_under_all_its_names(stored):
    tied = table(4)
    base = stored({"shared.weight": tied, "lm_head.weight": tied, "norm": table(1)})
    new = table(6, 50, torch.bfloat16)
    result = base.resize_vocab(6).overlay(stored({"shared.weight": new}, "top.pt"))
    assert_holds(result, {"shared.weight": new, "lm_head.weight": new, "norm": table(1)})
    assert len(result.files) == 2
    assert not [note for note in result.notes if note.kind == "warning"]


def test_an_overlay_does_not_guess_which_half_of_a_broken_tie_a_name_follows(stored):
    base = stored(dict.fromkeys(["shared", "encoder.embed", "head"], table(4)))
    apart = {"head": table(4, 20), "shared": table(4, 40)}
    top = stored(apart, "top.pt")
    with pytest.raises(CheckpointError, match=r"'encoder\.embed' is tied .* 'head', 'shared'"):
        base.overlay(top)
    assert_holds(base.ignore("encoder").overlay(top), apart)
    together = stored(dict.fromkeys(apart, table(4, 60)), "tied.pt")
    assert_holds(base.overlay(together), dict.fromkeys(base, table(4, 60)))


@pytest.mark.parametrize(
    ("top", "cause"),
    [
        ({"w": table(5)}, r"\[5, 3\], but \[4, 3\] in the base; .*resize_vocab"),
        ({"w": table(4, dtype=torch.int8)}, "is int8, but float32"),
        ({"t5.w": table(4)}, r"'t5\.w' is not in .*allow_new"),
    ],
)
def test_an_overlay_that_does_not_fit(top, cause, stored):
    with pytest.raises(CheckpointError, match=cause):
        stored({"w": table(4)}).overlay(stored(top, "top.pt"))


def test_an_overlay_adds_names_on_request(stored):
    top = stored({"v": table(1)}, "top.pt")
    assert list(stored({"w": table(4)}).overlay(top, allow_new=True)) == ["w", "v"]


def test_resizing_touches_only_the_vocabulary(stored):
    tensors = {"wte.weight": table(4, 1), "lm_head.bias": torch.ones(4), "up.weight": table(4)}
    result = stored(tensors).with_config({"vocab_size": 4}).resize_vocab(5, keep=3, fill="zeros")
    padded = torch.cat([table(3, 1), torch.zeros(2, 3)])
    bias = torch.tensor([1.0, 1, 1, 0, 0])
    assert_holds(result, {**tensors, "wte.weight": padded, "lm_head.bias": bias})
    assert result.config == {"vocab_size": 5}


def test_new_rows_are_the_mean_of_those_that_stay(stored):
    large = torch.rand(1100, 1000).bfloat16()  # It is summed in two runs.
    tensors = {"wte.weight": large, "lm_head.bias": torch.arange(1100.0)}
    result = stored(tensors).resize_vocab(1102, keep=1099)
    for name, old in tensors.items():
        mean = old[:1099].double().mean(0, keepdim=True).to(old.dtype)
        assert torch.equal(result[name].read(), torch.cat([old[:1099], mean, mean, mean]))
    part = result["wte.weight"].crop((1100, 7), (2, 5))
    assert torch.equal(part.read(), result["wte.weight"].read()[1100:, 7:12])


def test_padding_is_not_chosen_where_all_logits_are_negative(tmp_path):
    model, prompt = tiny_model("llama", tie_word_embeddings=False), torch.tensor([[1, 2, 3]])
    model.model.embed_tokens.weight.data[:, 0], model.lm_head.weight.data[:, 0] = 100, -5
    model.model.norm.weight.data.fill_(1)
    model.save_pretrained(base := tmp_path / "base")
    size, expected = model.config.vocab_size, model(prompt).logits[0].argmax(1)
    ours = shardload.from_pretrained(open_checkpoint(base).resize_vocab(size + 8), device="cpu")
    assert torch.equal(ours(prompt[0]).argmax(1), expected) and not ours.load_report.warnings
    for flags, is_zero in ([], False), (["--vocab-fill", "zeros"], True):
        out = tmp_path / str(is_zero)
        assert not cli(
            "convert", base, "--vocab-size", size + 8, *flags, "--output", out
        ).returncode
        chosen = shardload.from_pretrained(out, device="cpu")(prompt[0]).argmax(1)
        assert (chosen >= size).all() if is_zero else torch.equal(chosen, expected)


def test_resizing_pythia_equals_that_of_transformers(tmp_path):
    model = tiny_model("gpt_neox", num_attention_heads=3)
    model.save_pretrained(tmp_path)
    base = open_checkpoint(tmp_path)
    assert {"gpt_neox.embed_in.weight", "embed_out.weight"} <= base.keys()
    resized = base.resize_vocab(30)
    model.resize_token_embeddings(30)
    assert resized.config["vocab_size"] == 30
    assert resized["gpt_neox.embed_in.weight"].read().equal(model.get_input_embeddings().weight)
    assert resized["embed_out.weight"].read().equal(model.get_output_embeddings().weight)


def test_a_borrowed_config_takes_the_new_size_unless_another_table_is_meant(stored):
    tensors = {"shared.weight": table(6), "codes.weight": table(2)}
    checkpoint = stored(tensors).with_config({"vocab_size": 4})
    assert checkpoint.resize_vocab(6).config == {"vocab_size": 6}
    assert checkpoint.resize_vocab(3, names="codes").config == {"vocab_size": 4}


@pytest.mark.parametrize("inner", [{"vocab_size": 4}, {}])  # Gemma 3 leaves its default out.
def test_a_model_of_several_parts_takes_the_new_size(stored, inner):
    tensors = {"language_model.model.embed_tokens.weight": table(4), "codes.weight": table(2)}
    checkpoint = stored(tensors).with_config({"text_config": inner})
    assert checkpoint.resize_vocab(6).config == {"text_config": {"vocab_size": 6}}
    assert checkpoint.resize_vocab(3, names="codes").config == {"text_config": inner}


def test_resizing_does_not_guess(stored):
    checkpoint = stored({"a.wte.weight": table(4), "b.wte.weight": table(6), "q": table(4).char()})
    assert checkpoint.resize_vocab(2, names="b")["a.wte.weight"].shape == (4, 3)
    for options, cause in [
        ({}, "no one vocabulary"),
        ({"names": ["c"]}, "'c' is not in"),
        ({"names": "q"}, "quantized"),
        ({"names": "a", "keep": 5}, "has 4 rows"),
        ({"names": "a", "keep": 9}, "cannot have 8 rows"),
        ({"names": "a", "fill": "ones"}, "give mean or zeros"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            checkpoint.resize_vocab(8, **options)


@pytest.mark.parametrize(
    ("name", "parts", "cause"),
    [
        ("new", ["a", "wide"], r"float32 \[2, 3\], float32 \[3, 2\]"),
        ("new", ["a", "packed"], "differ only in their rows"),
        ("new", ["a", "absent"], "'absent' is not in"),
        ("wide", ["a"], "has that name"),
        ("new", [], "parts"),
    ],
)
def test_a_join_that_does_not_fit(name, parts, cause, stored):
    checkpoint = stored({"a": table(2), "wide": table(2).T, "packed": table(2).char()})
    with pytest.raises(CheckpointError, match=cause):
        checkpoint.join(name, parts)


def test_surgery_reads_nothing(stored, tmp_path):
    base, top = stored({"m.wte.weight": table(4), "m.x": table(1)}), stored({"y": table(1)}, "t.pt")
    for path in tmp_path.iterdir():
        path.unlink()
    result = base.select("m").resize_vocab(9).rename({"x": "y"}).overlay(top)
    assert result.join("all", ["wte.weight", "y"]).ignore("z")["all"].shape == (10, 3)


@pytest.fixture(scope="module")
def two_formats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("surgery")
    save({"a": table(9).T.contiguous().T, "b": table(4, 30, torch.float16)}, folder / "w.pt")
    save_file({"c": table(7, 60)}, folder / "w.safetensors")
    return open_checkpoint(folder / "w.pt"), open_checkpoint(folder / "w.safetensors")["c"]


@settings(max_examples=40)
@given(taken=st.integers(0, 7), rows=st.integers(1, 25), size=st.integers(1, 5))
def test_each_rank_reads_only_its_slice_of_the_result(two_formats, taken, rows, size):
    first, other = two_formats
    joined = first.join("weight", ["a", other.narrow(0, 0, taken), "b"])
    checkpoint = joined.resize_vocab(rows, names="weight", fill="zeros")
    expected = torch.cat([table(9), table(taken, 60), table(4, 30), torch.zeros(25, 3)])[:rows]
    row_bytes = [12] * (9 + taken) + [6] * 4
    slices = []
    for rank in range(size):
        layer = VocabParallelEmbedding(rows, 3, group=ParallelGroup(rank, size), device="meta")
        report = shardload.load_model(layer, checkpoint, device="cpu")
        assert report.bytes_read == sum(row_bytes[layer.rows.start : layer.rows.stop])
        slices.append(layer.weight)
    assert torch.equal(torch.cat(slices), expected)
