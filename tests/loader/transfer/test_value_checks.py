"""The value checks: damage is refused where it matters, and warned about elsewhere."""

import contextlib
import random
import shutil
import warnings

import pytest
import torch
from benchmarks import checkpoints
from safetensors.torch import load_file, save_file
from torch import nn

import shardload
from adapter_support import train
from fake_cuda import FakeCuda
from shardload import CheckpointError
from shardload.loader.core.files import READ_PATH_VARIABLE
from support import TOKENS, cli, tiny_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DOWN = "model.layers.1.mlp.down_proj.weight"
EMBEDDING = "model.embed_tokens.weight"
ESSENTIAL = [
    DOWN,
    "model.layers.0.self_attn.k_proj.weight",
    "model.layers.0.input_layernorm.weight",
    "model.norm.weight",
    "lm_head.weight",
]


def put(path, name, value, position=-1):
    """Overwrites one value of a tensor in a safetensors file."""
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensors[name].view(-1)[position] = value
    save_file(tensors, path, {"format": "pt"})


def zero(path, start, stop=None):
    data = bytearray(path.read_bytes())
    data[start:stop] = bytes(len(data[start:stop]))
    path.write_bytes(data)


def load(folder, **options):
    return shardload.from_pretrained(folder, **{"device": "cpu", **options})


@pytest.fixture
def weights(llama):
    return llama / "model.safetensors"


@pytest.mark.parametrize("name", ESSENTIAL)
@pytest.mark.parametrize(("value", "word"), [(torch.nan, "NaN"), (-torch.inf, "infinity")])
def test_what_is_not_finite_is_refused_with_file_and_tensor(weights, name, value, word):
    put(weights, name, value)
    with pytest.raises(CheckpointError, match="allow_values") as raised:
        load(weights.parent)
    assert raised.value.problems == (f"'{name}' gets {word} from {weights}",)


@pytest.mark.parametrize("device", [contextlib.nullcontext, FakeCuda], ids=["cpu", "ring"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("path", ["auto", "read", "direct"])
def test_a_flipped_exponent_bit_on_every_path(weights, monkeypatch, path, dtype, device):
    monkeypatch.setenv(READ_PATH_VARIABLE, path)
    data = bytearray(weights.read_bytes())
    data[shardload.open_checkpoint(weights)[DOWN].offset + 4 * 50 + 3] ^= 0x40
    weights.write_bytes(data)
    with (
        device(),
        pytest.raises(CheckpointError, match=rf"'{DOWN}' gets a value of magnitude .*e\+3"),
    ):
        load(weights.parent, dtype=dtype)


def test_large_values_that_training_leaves_pass(weights):
    put(weights, "model.norm.weight", 3e5)
    assert not load(weights.parent).load_report.warnings


def test_junk_in_an_embedding_is_a_warning(weights):
    put(weights, EMBEDDING, torch.nan)
    with pytest.warns(UserWarning, match=f"{EMBEDDING}: it gets NaN"):
        model = load(weights.parent)
    assert list(model.load_report.warnings) == [EMBEDDING]
    assert model(torch.tensor(TOKENS)).isfinite().all()


def test_an_embedding_that_is_also_the_head_is_essential(tmp_path):
    tiny_model(tie_word_embeddings=True).save_pretrained(tmp_path)
    put(tmp_path / "model.safetensors", EMBEDDING, torch.nan)
    with pytest.raises(CheckpointError, match=f"'{EMBEDDING}' gets NaN"):
        load(tmp_path)


def test_one_expert_is_named(tmp_path):
    config = checkpoints.EXPERTS | checkpoints.SMALL | {"num_experts": 8}
    (path,) = checkpoints.write_checkpoint(tmp_path, config).glob("*.safetensors")
    put(path, name := "model.layers.1.mlp.experts.5.up_proj.weight", torch.inf)
    with pytest.raises(CheckpointError, match=f"'{name}' gets infinity"):
        load(tmp_path)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 1e30])
def test_any_module_has_roles(tmp_path, value):
    def build():
        module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Embedding(4, 4))
        module.wpe, module.relative_attention_bias = nn.Embedding(4, 4), nn.Embedding(4, 4)
        module.mask, module.input_min = nn.Buffer(torch.zeros(4)), nn.Buffer(torch.zeros(()))
        module.gain, module.masked_spec_embed = (nn.Parameter(torch.ones(4)) for _ in "ab")
        return module

    path, tensors, verdicts = tmp_path / "model.safetensors", build().state_dict(), {}
    for name in tensors.keys() - {"1.num_batches_tracked"}:
        save_file(tensors, path)
        put(path, name, value)
        try:
            shardload.load_model(torch.compile(build()) if name == "0.bias" else build(), path)
            verdicts[name] = None
        except UserWarning:
            verdicts[name] = "warns"
        except CheckpointError as error:
            assert f"'{name}' gets" in str(error)
    limits = dict.fromkeys(["mask", "input_min"] if value == value else [])
    assert verdicts == {"2.weight": "warns", "masked_spec_embed": "warns"} | limits


def test_a_router_s_correction_is_essential(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    sizes = {"moe_intermediate_size": 8, "first_k_dense_replace": 1}
    tiny_model("glm4_moe", **experts, **sizes).save_pretrained(tmp_path)
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    put(tmp_path / "model.safetensors", name, torch.nan)
    with pytest.raises(CheckpointError, match=f"'{name}' gets NaN"):
        load(tmp_path)
    assert not load(tmp_path, allow_values=[name]).load_report.warnings


@pytest.mark.parametrize("allowed", ["*.k_proj.weight", "model.layers.0", ["*.qkv_proj.*"]])
def test_allow_values_exempts_names_of_the_file_or_the_model(weights, allowed):
    put(weights, ESSENTIAL[1], torch.nan)
    model = load(weights.parent, allow_values=allowed)
    assert model.model.layers[0].self_attn.qkv_proj.weight.isnan().sum() == 1
    put(weights, DOWN, torch.nan)
    with pytest.raises(CheckpointError) as raised:
        load(weights.parent, allow_values=allowed)
    assert len(raised.value.problems) == 1 and DOWN in raised.value.problems[0]


def test_the_command_line(weights):
    put(weights, DOWN, torch.nan)
    refused = cli("load", weights.parent, "--device", "cpu")
    assert refused.returncode == 1 and "--allow-values" in refused.stderr
    assert cli("load", weights.parent, "--device", "cpu", "--allow-values", DOWN).returncode == 0


def outcome(group, folder):
    try:
        with warnings.catch_warnings(action="ignore"):
            return load(folder, group=group).load_report.warnings
    except CheckpointError as error:
        return str(error)


def test_what_one_rank_finds_reaches_all(ranks, weights):
    put(weights, EMBEDDING, torch.nan)
    assert all(list(found) == [EMBEDDING] for found in ranks.run(3, outcome, weights.parent))
    put(weights, DOWN, torch.nan)
    assert all(f"'{DOWN}' gets NaN" in found for found in ranks.run(3, outcome, weights.parent))


def test_a_damaged_adapter_is_named(llama_original, llama_reference, tmp_path):
    train(llama_reference, tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    put(path, "base_model.model.model.layers.1.mlp.down_proj.lora_B.weight", torch.nan)
    with pytest.raises(CheckpointError) as raised:
        load(llama_original, adapters=[tmp_path])
    assert raised.value.problems == (f"'{DOWN}' gets NaN from {path}",)


@pytest.mark.parametrize("use_dora", [False, True], ids=["by the engine", "by torch"])
def test_what_arithmetic_makes_is_checked(llama_original, llama_reference, tmp_path, use_dora):
    train(llama_reference, tmp_path / "a", use_dora=use_dora)
    train(llama_reference, tmp_path / "b")
    adapters = [shardload.Adapter(tmp_path / "b", 1e20), tmp_path / "a"]
    with pytest.raises(CheckpointError, match="from the arithmetic of its scales or adapters"):
        load(llama_original, adapters=adapters)


@pytest.mark.parametrize("name", [DOWN, f"{DOWN}_scale_inv"])
def test_fp8_codes_and_scales(tmp_path, name):
    config = checkpoints.DENSE | checkpoints.SMALL | checkpoints.FP8
    (path,) = checkpoints.write_checkpoint(tmp_path, config).glob("*.safetensors")
    put(path, name, torch.nan)
    with pytest.raises(CheckpointError) as raised:
        load(tmp_path)
    assert raised.value.problems == (f"'{DOWN}' gets NaN from {path}",)


def test_a_transposed_tensor_of_a_torch_file(tmp_path):
    weight = torch.ones(8, 4).T
    weight[2, 5] = torch.nan
    torch.save({"weight": weight}, tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match=r"'weight' gets NaN from .*model\.pt"):
        shardload.load_model(nn.Linear(8, 4, bias=False), tmp_path / "model.pt")


@pytest.mark.parametrize(
    "take", [lambda w: w[:, 256:], lambda w: w[:, 256:] * 1], ids=["copied", "computed"]
)
@pytest.mark.parametrize("rows", [2, 2048], ids=["small", "large"])
def test_loaders_of_other_engines(tmp_path, rows, take):
    layer, path = nn.Linear(256, rows, bias=False), tmp_path / "model.safetensors"
    layer.tp_size = 2
    layer.weight.weight_loader = lambda param, weight: param.data.copy_(take(weight))
    save_file({"weight": torch.ones(rows, 512)}, path)
    shardload.load_model(layer, path)
    put(path, "weight", torch.nan)
    with pytest.raises(CheckpointError, match="'weight' gets NaN"):
        shardload.load_model(layer, path)


def install(layer, weight):
    layer.weight = nn.Parameter(weight)


def repack(layer, weight):
    layer.weight, layer.packed = None, weight * 2


@pytest.mark.parametrize(
    "put_in",
    [install, repack, lambda layer, w: layer.weight.data.copy_(torch.tensor(w.numpy()))],
    ids=["installed", "repacked", "through numpy"],
)
def test_loaders_that_do_not_copy(tmp_path, put_in):
    def load_with(values):
        save_file({"weight": values}, tmp_path / "model.safetensors")
        layer = nn.Linear(256, 2, bias=False)
        layer.weight.weight_loader = lambda param, weight: put_in(layer, weight)
        shardload.load_model(layer, tmp_path / "model.safetensors")

    load_with(torch.arange(2.0).repeat_interleave(256).view(2, 256))
    with pytest.raises(CheckpointError, match="'weight' gets NaN"):
        load_with(torch.full((2, 256), torch.nan))


def test_a_reload_keeps_the_old_weights_and_the_exemptions(llama_original, weights):
    put(weights, DOWN, torch.nan)
    model = load(llama_original)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(CheckpointError, match=f"'{DOWN}' gets NaN"):
        shardload.reload(model, weights.parent)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    shardload.reload(model, weights.parent, allow_values=[DOWN])
    shardload.reload(model, weights.parent, force=True)
    assert model.state_dict()[DOWN].isnan().any()


def test_a_half_zeroed_shard(ranks, weights):
    zero(weights, weights.stat().st_size // 2)
    with pytest.raises(CheckpointError, match=f"zero bytes of {weights} from offset"):
        load(weights.parent)
    assert all("zero bytes" in found for found in ranks.run(3, outcome, weights.parent))


def test_holes_anywhere_that_cross_from_the_middle_of_a_row(weights):
    tensors, original, chance = (
        shardload.open_checkpoint(weights),
        weights.read_bytes(),
        random.Random(0),
    )
    matrices = [v for v in tensors.values() if len(v.shape) == 2]
    for value in matrices:
        rows, columns = value.shape
        first = chance.randrange(1, rows - 5) * columns + chance.randrange(1, columns - 2)
        weights.write_bytes(original)
        zero(weights, value.offset + 4 * first + 1, value.offset + value.nbytes + 64)
        with pytest.raises(CheckpointError, match="zero bytes"):
            load(weights.parent)


@pytest.mark.parametrize("ignored", [False, True], ids=["at a row", "in an ignored tensor"])
def test_a_tail_that_is_lost_from_a_page_on(tmp_path, ignored):
    """Rows of 8 bytes begin on every page."""
    model = nn.ModuleDict({name: nn.Linear(2, 2000, bias=False) for name in "abc"})
    save_file(model.state_dict(), path := tmp_path / "model.safetensors")
    options = {"ignore": "a"} if ignored and model.pop("a") else {}
    shardload.load_model(model, path, **options)
    zero(path, 8192)
    with pytest.raises(CheckpointError, match="zero bytes"):
        shardload.load_model(model, path, **options)


@pytest.mark.parametrize("ignore", [None, "a"])
def test_zero_matrices_at_the_end_of_a_file_pass(tmp_path, ignore):
    model = nn.ModuleDict({name: nn.Linear(2, 2000, bias=False) for name in "abc"})
    model.b.weight.data.zero_(), model.c.weight.data.zero_()
    save_file(model.state_dict(), path := tmp_path / "model.safetensors")
    if ignore:
        model.pop(ignore)
    assert not shardload.load_model(model, path, ignore=ignore).warnings


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its matrices take 4 MiB."""
    sizes = {"hidden_size": 256, "intermediate_size": 4096, "vocab_size": 1024}
    folder = tmp_path_factory.mktemp("wide")
    tiny_model(num_hidden_layers=1, **sizes).save_pretrained(folder)
    return folder


def with_a_hole(source, folder, name, size, shift=0):
    """From a multiple of `size` in the file, plus `shift`."""
    path = shutil.copytree(source, folder, dirs_exist_ok=True) / "model.safetensors"
    offset = shardload.open_checkpoint(path)[name].offset + 100_000
    zero(path, start := offset + -offset % size + shift, start + size)
    return folder


@pytest.mark.parametrize("name", ["up_proj", "down_proj"])
@pytest.mark.parametrize(("size", "shift"), [(1 << 20, 0), (4096, 0), (10_000, 77)])
def test_a_hole_within_one_tensor(wide, tmp_path, name, size, shift):
    name = f"model.layers.0.mlp.{name}.weight"
    with pytest.raises(CheckpointError, match=f"'{name}' lies in the .* zero bytes"):
        load(with_a_hole(wide, tmp_path, name, size, shift))
    assert not load(tmp_path, allow_values=[name]).load_report.warnings


@pytest.mark.parametrize("quantized", ["dequantize", "packed"])
def test_a_hole_in_quantized_codes(tmp_path, quantized):
    config = checkpoints.DENSE | checkpoints.SMALL | checkpoints.FP8
    (path,) = checkpoints.write_checkpoint(tmp_path, config).glob("*.safetensors")
    codes = shardload.open_checkpoint(path)[DOWN]
    zero(path, start := codes.offset + codes.shape[1] * 5 // 2, start + 8192)
    with pytest.raises(CheckpointError, match=f"'{DOWN}' lies in"):
        load(tmp_path, quantized=quantized)


def test_a_hole_in_rows_that_ranks_share(ranks, wide, tmp_path):
    with_a_hole(wide, tmp_path, "model.layers.0.mlp.down_proj.weight", 1 << 16)
    assert all("zero bytes" in found for found in ranks.run(2, outcome, tmp_path))


def test_a_hole_in_an_embedding_is_junk_unless_it_keeps_to_pages(wide, tmp_path):
    with pytest.warns(UserWarning, match="zero bytes"):
        load(with_a_hole(wide, tmp_path, EMBEDDING, 8192, 100))
    with pytest.raises(CheckpointError, match="zero bytes"):
        load(with_a_hole(wide, tmp_path, EMBEDDING, 8192))


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w[16:40].zero_(),
        lambda w: w[::3].zero_(),
        lambda w: (w[16:40].zero_(), w[15, -3:].zero_(), w[40, 0].zero_()),
        lambda w: w[:, 1000:3500].zero_(),
        lambda w: w[16:32, 1000:3500].zero_(),
        lambda w: (w[16:40].zero_(), w[:, 3000:].zero_(), w[:, :500].zero_()),
        lambda w: w.copy_(torch.block_diag(*[torch.ones(16, 1024)] * 4)),
        lambda w: w.mul_(torch.rand(w.shape, generator=torch.manual_seed(0)) < 0.001),
        lambda w: w.triu_(2000),
    ],
)
def test_long_runs_of_zeros_on_purpose_pass(tmp_path, change):
    layer = nn.Linear(4096, 64)
    change(layer.weight.data)
    save_file(layer.state_dict(), path := tmp_path / "model.safetensors")
    assert not shardload.load_model(layer, path).warnings


def test_a_fused_bias_may_be_zero_for_the_keys(tmp_path):
    layer = nn.Linear(2, 3 * 4096)
    layer.bias.data[4096:8192] = 0
    save_file(layer.state_dict(), path := tmp_path / "model.safetensors")
    assert not shardload.load_model(layer, path).warnings


def pruned(weight):
    weight[torch.rand(weight.shape, generator=torch.manual_seed(0)) < 0.6] = 0
    weight[-1, -5:] = 0


ON_PURPOSE = {
    "a whole matrix": lambda weight: weight.zero_(),
    "the last rows": lambda weight: weight[20:].zero_(),
    "padding on both sides": lambda weight: (weight[20:].zero_(), weight[:, 30:].zero_()),
    "pruning": pruned,
    "a triangle": lambda weight: weight.tril_(),
}


@pytest.mark.parametrize("pattern", ON_PURPOSE)
def test_zeros_on_purpose_pass(weights, pattern):
    """The tensor after it in the file is zero too."""
    tensors = {key: tensor.clone() for key, tensor in load_file(weights).items()}
    ON_PURPOSE[pattern](tensors[DOWN])
    tensors[DOWN.replace("down", "gate")].zero_()
    save_file(tensors, weights)
    assert not load(weights.parent).load_report.warnings
