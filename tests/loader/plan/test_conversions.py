"""`load_model` on transformers' models, whose files have other names and shapes than they do."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import conversion_mapping
from transformers import core_model_loading as rules

import shardload
from shardload import CheckpointError, load_model
from shardload.loader.plan.model import with_defaults
from shardload.loader.plan.tracing import traced
from support import randomise, tiny_model

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER = {**SMALL, "intermediate_size": 24}
IMAGES = {"image_size": 8, "patch_size": 4}


def built(name, **settings):
    kind = getattr(transformers, name)
    return randomise(kind(kind.config_class(**settings)))


MODELS = {
    "mixtral": lambda: tiny_model("mixtral", num_local_experts=12),
    "neox": lambda: built("GPTNeoXForCausalLM", **ENCODER, vocab_size=37),
    "vit": lambda: built("ViTForImageClassification", **ENCODER, **IMAGES),
    "dinov2": lambda: built("Dinov2Model", **SMALL, **IMAGES, use_swiglu_ffn=True),
    "bert": lambda: built("BertForMaskedLM", **ENCODER, vocab_size=37),
}


def if_installed(operation, *arguments):
    """The oldest transformers lacks some operations."""
    return [getattr(rules, operation)(*arguments)] if hasattr(rules, operation) else []


def blank(model):
    """Of the same class, with no right value in it."""
    return randomise(copy.deepcopy(model), seed=99)


def assert_same(model, reference):
    torch.testing.assert_close(
        dict(model.state_dict()), dict(reference.state_dict()), atol=0, rtol=0
    )


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: value.clone() for name, value in load_file(path).items()}), path)
    return folder


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_loads_what_it_saved(tmp_path, kind, original):
    reference = MODELS[kind]()
    reference.save_pretrained(tmp_path, save_original_format=original)
    report = load_model(model := blank(reference), tmp_path)
    assert_same(model, reference)
    stored = shardload.open_checkpoint(tmp_path)
    assert report.renamed.keys() == stored.keys() - model.state_dict().keys()
    assert report.bytes_read == sum(value.nbytes for value in stored.values())


def test_a_subclass_and_a_trainers_prefix(tmp_path):
    class Mine(transformers.MixtralForCausalLM):
        pass

    (reference := MODELS["mixtral"]()).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: {f"module._orig_mod.{n}": t for n, t in tensors.items()})
    load_model(model := Mine(reference.config), tmp_path)
    assert_same(model, reference)


def test_a_slice_of_stacked_experts_reads_only_those(tmp_path):
    (reference := MODELS["mixtral"]()).save_pretrained(tmp_path)
    name = "model.layers.1.mlp.experts.gate_up_proj"
    stack = with_defaults(reference).adapt_checkpoint(shardload.open_checkpoint(tmp_path))[name]
    part = stack.narrow(0, 9, 2).narrow(1, 30, 20)
    assert torch.equal(part.read(), reference.get_parameter(name)[9:11, 30:50])
    assert part.stored_bytes() == part.nbytes


@pytest.mark.parametrize(
    ("lost", "added", "message"),
    [
        ("3.w2", "12.w2", r"experts\.3\.w2\.weight' is missing"),
        ("11.w1", None, r"cannot become .*gate_up_proj"),
        ("11.w2", None, r"down_proj' has the shape \[11,"),
    ],
)
def test_a_missing_expert_is_refused(tmp_path, lost, added, message):
    def change(tensors):
        name = "model.layers.0.block_sparse_moe.experts.{}.weight".format
        value = tensors.pop(name(lost))
        return tensors | ({name(added): value} if added else {})

    (model := MODELS["mixtral"]()).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=message):
        load_model(model, rewrite(tmp_path, change))


def test_old_names_and_a_head_that_the_trunk_lacks(tmp_path):
    def old(name):
        return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    (reference := MODELS["bert"]()).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: {old(name): value for name, value in tensors.items()})
    report = load_model(trunk := blank(reference.bert), tmp_path)
    assert_same(trunk, reference.bert)
    assert "head" in report.skipped["cls.predictions.bias"]
    assert "bert.embeddings.LayerNorm.gamma" in report.renamed
    rewrite(tmp_path, lambda tensors: tensors | {"encoder.extra.LayerNorm.gamma": torch.ones(1)})
    with pytest.raises(CheckpointError, match=r"extra\.LayerNorm\.gamma' has no place"):
        load_model(trunk, tmp_path)


def test_an_old_and_a_new_name_for_one_tensor_are_refused(tmp_path):
    (model := MODELS["bert"]()).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: tensors | {"bert.embeddings.LayerNorm.gamma": torch.ones(16)})
    with pytest.raises(CheckpointError, match="are both"):
        load_model(model, tmp_path)


def test_a_tie_that_the_model_has_lost(tmp_path):
    (reference := MODELS["bert"]()).save_pretrained(tmp_path)
    model = blank(reference)
    model.cls.predictions.decoder.weight = torch.nn.Parameter(torch.zeros(37, 16))
    load_model(model, tmp_path, allow_missing="cls.predictions.decoder")
    assert not model.cls.predictions.decoder.weight.any()
    model.cls.to("meta")
    load_model(model, tmp_path)
    assert_same(model, reference)


def test_a_reload_follows_a_lost_tie_as_the_load_did(tmp_path):
    (first := MODELS["bert"]()).save_pretrained(tmp_path / "first")
    (second := randomise(copy.deepcopy(first), seed=5)).save_pretrained(tmp_path / "second")
    model = blank(first)
    model.cls.to("meta")
    load_model(model, tmp_path / "first")
    shardload.reload(model, tmp_path / "second")
    assert_same(model, second)


def test_keys_that_the_class_declares_ignorable(tmp_path):
    (reference := MODELS["neox"]()).save_pretrained(tmp_path)
    mask = "gpt_neox.layers.0.attention.bias"
    rewrite(tmp_path, lambda tensors: tensors | {mask: torch.ones(4, 4, dtype=torch.bool)})
    report = load_model(model := blank(reference), tmp_path)
    assert mask in report.skipped
    assert_same(model, reference)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tensors_that_the_class_does_not_save(tmp_path, device):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 37}
    config = transformers.MarianConfig(**sizes, pad_token_id=0, decoder_start_token_id=0)
    (reference := transformers.MarianMTModel(config)).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: {n: t for n, t in tensors.items() if "logits" not in n})
    with torch.device(device):
        model = transformers.MarianMTModel(config)
    report = load_model(model, tmp_path, device="cpu")
    assert_same(model, reference)
    assert {"final_logits_bias", "model.encoder.embed_positions.weight"} <= report.skipped.keys()


def test_a_missing_weight_that_the_class_allows_is_never_made_up(tmp_path):
    (model := MODELS["vit"]()).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: {n: t for n, t in tensors.items() if "classifier.w" not in n})
    model._keys_to_ignore_on_load_missing = {"classifier"}
    load_model(model, tmp_path, allow_missing="classifier.weight")
    for device in ("cpu", "meta"):
        with pytest.raises(CheckpointError, match=r"'classifier\.weight' is missing"):
            load_model(model.to(device), tmp_path, device="cpu")


def test_a_missing_weight_that_the_class_allows_keeps_no_earlier_values(tmp_path):
    (model := MODELS["vit"]()).save_pretrained(tmp_path)
    name = "vit.layernorm.weight"
    rewrite(tmp_path, lambda tensors: {n: t for n, t in tensors.items() if n != name})
    model._keys_to_ignore_on_load_missing = {name}
    with pytest.raises(CheckpointError, match="is missing"):
        load_model(model, tmp_path)
    model.get_parameter(name).data.fill_(1)
    assert name in load_model(model, tmp_path).skipped


class Doubled(rules.ConversionOps):
    def convert(self, input_dict, source_patterns, target_patterns, **kwargs):
        return {target_patterns[0]: 2 * input_dict[source_patterns[0]][0]}


class Toy(transformers.PreTrainedModel):
    def __init__(self):
        super().__init__(transformers.PreTrainedConfig(num_attention_heads=2))
        self.q, self.k = (torch.nn.Linear(6, size, bias=False) for size in (8, 8))
        self.post_init()


@pytest.fixture
def register(monkeypatch):
    conversion_mapping.get_checkpoint_conversion_mapping("legacy")
    monkeypatch.setattr(conversion_mapping, "USER_REGISTERED_MAPPINGS", {"Toy"})
    table = conversion_mapping._checkpoint_conversion_mapping_cache
    return lambda *transforms: monkeypatch.setitem(table, "Toy", list(transforms))


@pytest.mark.parametrize(
    ("shape", "operations"),
    [
        *(((16, 6), [split]) for split in if_installed("Split", 0)),
        ((16, 6), [rules.Interleave(0), rules.Chunk(0)]),
        ((16, 6), [rules.Interleave(0, inverse=True), rules.Chunk(0)]),
        ((8, 12), [rules.Interleave(1), rules.Chunk(1)]),
        ((6, 16), [rules.Transpose(), rules.Chunk(0)]),
        ((16, 6), [rules.Chunk(0), rules.PermuteForRope(permute_layer_names=["q"])]),
    ],
)
def test_operations_give_what_they_give_in_transformers(tmp_path, register, shape, operations):
    converter = rules.WeightConverter("fused.weight", ["q.weight", "k.weight"], operations)
    register(converter)
    save_file({"fused.weight": (fused := torch.randn(shape))}, tmp_path / "model.safetensors")
    load_model(model := Toy(), tmp_path)
    converter.add_tensor("q.weight", "fused.weight", "fused.weight", fused)
    expected = converter.convert("q.weight", model=model, config=model.config)
    assert_close = torch.testing.assert_close
    assert_close(dict(model.state_dict()), expected, atol=0, rtol=0)


@pytest.mark.parametrize("original", [True, False])
def test_a_conversion_that_keeps_the_name_runs_only_on_the_original_layout(
    tmp_path, register, original
):
    interleave = rules.WeightConverter("q.weight", "q.weight", [rules.Interleave(0)])
    register(interleave, rules.WeightRenaming("key.weight", "k.weight"))
    (reference := randomise(Toy())).save_pretrained(tmp_path, save_original_format=original)
    load_model(model := blank(reference), tmp_path)
    assert_same(model, reference)


def test_an_operation_that_computes_is_refused(tmp_path, register):
    register(rules.WeightConverter("half.weight", "q.weight", [Doubled()]))
    tensors = {"half.weight": torch.ones(8, 6), "k.weight": torch.ones(8, 6)}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"half\.weight.*Doubled.*mul"):
        load_model(Toy(), tmp_path)


@pytest.mark.parametrize(
    ("operation", "counts", "targets"),
    [
        (rules.ErnieFuseAndSplitTextVisionExperts(), 4, ["text", "vision"]),
        *((merge, 1, ["merged"]) for merge in if_installed("Inkling2LoopMergeMessageQueries")),
    ],
)
def test_operations_of_single_models_run_on_lazy_tensors(tmp_path, operation, counts, targets):
    tensors = {f"{part}.{n}": torch.randn(6, 5) for part in "ab" for n in range(counts)}
    save_file(tensors, tmp_path / "model.safetensors")
    stored = shardload.open_checkpoint(tmp_path)

    def converted(tensor_of):
        inputs = {part: [tensor_of(f"{part}.{n}") for n in range(counts)] for part in "ab"}
        return dict(operation.convert(inputs, ["a", "b"], targets, config=None))

    lazy = converted(lambda name: traced(stored[name]))
    results = {name: tensor.lazy.read() for name, tensor in lazy.items()}
    torch.testing.assert_close(results, converted(tensors.get), atol=0, rtol=0)
