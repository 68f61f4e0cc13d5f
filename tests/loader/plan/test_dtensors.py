"""Models that real FSDP2 and tensor parallelism have sharded, as destinations and as sources."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import shardload
from adapter_support import saved
from sent_tensors import assert_holds, weights_of
from shardload import CheckpointError, load_model, reload
from support import TOKENS, assert_close, randomise, reference_logits, tiny_model

INPUTS = torch.linspace(-1, 1, 18).view(3, 6)
LAYOUTS = {"fsdp": 3, "tp": 2, "hsdp": 4, "fsdp+tp": 4}


def mlp(width=10):
    """With two outputs, some ranks have empty shards."""
    return nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 2))


def line(group):
    return DeviceMesh.from_group(group.process_group, "cpu", mesh_dim_names=("all",))


def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def sharded(model, layout, group):
    mesh = square() if group.size == 4 else line(group)
    if "tp" in layout:
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(model, mesh["inner"] if mesh.ndim == 2 else mesh, plan)
    if layout != "tp":
        mesh = mesh["outer"] if "tp" in layout else mesh
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    return model


def load_train_and_reload(group, layout, device, path, other):
    with torch.device(device):
        model = sharded(mlp(), layout, group)
    report = load_model(model, path)
    assert report.ranks == group.size
    assert report.bytes_read == sum(p.to_local().nbytes for p in model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    (first := model(INPUTS)).sum().backward()
    optimizer.step()
    with torch.no_grad():
        outputs = [first.detach(), model(INPUTS)]
        for source in path, other, iter(other.items()):  # FSDP's root stays gathered in between.
            reload(model, source)
            outputs.append(model(INPUTS))
    reload(plain := mlp(), model.state_dict())
    assert_holds(plain, other)
    return [output + 0 for output in outputs]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sharded_model_is_loaded_trained_and_reloaded(tmp_path, ranks, layout, device):
    first, other = randomise(mlp(), 0), randomise(mlp(), 1)
    save_file(first.state_dict(), path := tmp_path / "model.safetensors")
    (before := first(INPUTS)).sum().backward()
    torch.optim.SGD(first.parameters(), lr=0.1).step()
    expected = [before, first(INPUTS), before, other(INPUTS), other(INPUTS)]
    arguments = layout, device, path, other.state_dict()
    for outputs in ranks.run(LAYOUTS[layout], load_train_and_reload, *arguments):
        assert_close(outputs, expected)


def fsdp_transformer(group, folder, model):
    for layer in model.model.layers:
        fully_shard(layer, mesh=line(group))
    load_model(fully_shard(model, mesh=line(group)), folder)
    return model


def from_files_to_trainer_to_server(group, folder, other, config):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(config).eval()
    for module in model.model.embed_tokens, model.model.layers, model.model.norm, model.lm_head:
        module.to("meta")
    model.tie_weights()
    trainer = fsdp_transformer(group, folder, model)
    served = shardload.from_pretrained(other, group=group, device="cpu")
    tensors = list(trainer.state_dict().items())
    reload(served, dict(tensors[:: 1 if group.rank else -1]))
    logits = served(torch.tensor(TOKENS))
    return reference_logits(trainer), getattr(logits, "logits", logits)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_from_files_to_a_trainer_to_a_served_model(tmp_path, ranks, kind):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
    settings = {"tie_word_embeddings": True} if kind == "llama" else experts
    models = [tiny_model(kind, seed, **settings) for seed in (0, 1)]
    folders = [saved(model, tmp_path / str(n)) for n, model in enumerate(models)]
    for logits in ranks.run(3, from_files_to_trainer_to_server, *folders, models[0].config):
        assert_close(logits, (reference_logits(models[0]),) * 2)


def holding(tensor):
    model = nn.Module()
    model.weight = nn.Parameter(tensor)
    return model


def fill_every_placement(group):
    mesh, refused = square(), []
    singles = [Replicate(), Shard(0), Shard(1), _StridedShard(0, split_factor=2)]
    for rows in 1, 5, 8:
        values = torch.randn(rows, 3, generator=torch.Generator().manual_seed(rows))
        for placements in ([a, b] for a in singles for b in singles[:3]):
            expected = distribute_tensor(values, mesh, placements, src_data_rank=None)
            model = holding(torch.zeros_like(expected))
            try:
                load_model(model, {"weight": values})
            except CheckpointError:
                refused.append((rows, placements[0] == singles[-1]))
            else:
                assert model.weight.to_local().tolist() == expected.to_local().tolist()
    return refused


def test_placements_are_read_as_torch_distributes(ranks):
    for refused in ranks.run(4, fill_every_placement):
        assert all(rows != 8 and is_strided for rows, is_strided in refused)


def refusal(group, case):
    mesh, tensors = line(group), {"weight": torch.ones(4, 2)}
    local, placement = torch.zeros(2, 2), Shard(0)
    if case == "partial":
        local, placement = torch.zeros(4, 2), Partial()
    if case == "uneven":
        local = torch.zeros(1 + 2 * group.rank, 2)
    model = holding(DTensor.from_local(local, mesh, [placement], shape=(4, 2), stride=(2, 1)))
    if case == "shape":
        tensors["weight"] = torch.ones(2, 2)
    if case == "tied":
        model.head, tensors["head"] = model.weight, tensors["weight"] + 1
    if case == "hook":
        model.register_load_state_dict_pre_hook(lambda *_: None)
    if case == "loader":
        model.weight.weight_loader = lambda *_: None
    with pytest.raises(CheckpointError) as refused:
        load_model(model, tensors)
    assert not model.weight.to_local().any()
    return str(refused.value)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("partial", "do not make each rank's part a slice"),
        ("uneven", "by which this rank has [2, 2], but it holds"),
        ("shape", "the model needs [4, 2]"),
        ("tied", "are one DTensor"),
        ("hook", "has DTensors and load hooks"),
        ("loader", "split in two ways"),
    ],
)
def test_refusals(ranks, case, message):
    assert all(message in text for text in ranks.run(2, refusal, case))


def send_out_of_step(group, trouble, is_shared):
    tensors = {"a": torch.ones(3), "b": torch.ones(3) * 2}
    items = [(name, distribute_tensor(t, line(group), [Shard(0)])) for name, t in tensors.items()]
    model = nn.ParameterDict({name: torch.zeros(3) for name in tensors})
    before = weights_of(model)
    if group.rank:
        items = {"order": items[::-1], "ends": items[:1], "raises": map(items.__getitem__, (0, 2))}[
            trouble
        ]
    with pytest.raises((CheckpointError, IndexError)):
        reload(model, items, group=group if is_shared else None)
    assert_holds(model, before)
    dist.all_reduce(count := torch.ones(1), group=group.process_group)
    return count.item()


@pytest.mark.parametrize("trouble", ["order", "ends", "raises"])
@pytest.mark.parametrize("is_shared", [True, False], ids=["one model", "a model each"])
def test_no_rank_enters_a_gather_alone(ranks, trouble, is_shared):
    assert ranks.run(2, send_out_of_step, trouble, is_shared) == [2, 2]


def fail_before_the_first_gather(group, fill, send, adapter):
    tensors = {"a": distribute_tensor(torch.ones(3), line(group), [Shard(0)])}
    model = nn.ParameterDict({"a": torch.zeros(3)})
    with pytest.raises(CheckpointError) as failure:
        fill(model, send(tensors.items()), adapters=[adapter] * group.rank)
    assert not model["a"].any()
    fill(model, iter(tensors.items()) if group.rank else tensors)
    assert model["a"].all()
    return str(failure.value)


@pytest.mark.parametrize(("fill", "send"), [(reload, dict), (load_model, list)])
def test_ranks_with_a_model_each_learn_of_an_early_failure(ranks, tmp_path, fill, send):
    for failure in ranks.run(2, fail_before_the_first_gather, fill, send, tmp_path / "absent"):
        assert failure.startswith("rank 1: ") and "absent" in failure


def load_uneven_widths(group):
    for width in 3, 7:
        plain = randomise(mlp(width))
        model = sharded(mlp(width), "fsdp+tp", group)
        load_model(model, plain.state_dict())
        model[0].unshard()  # FSDP's own gather leaves the shard that TP has made.
        expected = plain[0].weight.chunk(2)[group.rank % 2]
        assert torch.equal(model[0].weight.to_local(), expected)
        reload(other := mlp(width), model.state_dict())
        assert_holds(other, plain)


def test_fsdp_over_uneven_tensor_parallelism(ranks):
    ranks.run(4, load_uneven_widths)


def load_two_stages(group):
    """As with pipeline parallelism, each pair of ranks has weights of its own."""
    mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("stage", "copy", "shard"))
    model, plain = fully_shard(mlp(), mesh=mesh["copy", "shard"]), randomise(mlp(), group.rank // 2)
    report = load_model(model, plain.state_dict())
    reload(other := mlp(), model.state_dict())
    assert_holds(other, plain)
    return report.rank, report.ranks


def test_only_the_ranks_of_a_mesh_agree(ranks):
    assert ranks.run(4, load_two_stages) == [(0, 2), (1, 2)] * 2
