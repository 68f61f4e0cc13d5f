"""Ranks that were given different things are refused, and told which."""

import dataclasses
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

import shardload
from shardload import CheckpointError
from shardload.loader.core import host
from shardload.loader.plan.model import terms_of
from shardload.loader.ranks import checks
from shardload.loader.ranks.agreement import differences, plain
from shardload.parallel import RowParallelLinear, pretrained
from support import edit_json, free_memory, tiny_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def assert_refused(outcomes, *words):
    for outcome in outcomes:
        assert isinstance(outcome, CheckpointError), outcome
        assert all(word in str(outcome) for word in words), outcome


def load_own(group, sources, options=({}, {})):
    source = sources[group.rank] if isinstance(sources, list) else sources
    options = {"group": group, "device": "cpu", **options[group.rank]}
    return shardload.from_pretrained(source, **options).load_report


def test_dtypes_are_compared_as_they_resolve(ranks, llama):
    outcomes = ranks.attempt(2, load_own, llama, [{"dtype": "float16"}, {"dtype": "bfloat16"}])
    assert_refused(
        outcomes, "dtype is 'torch.float16' on rank 0, but 'torch.bfloat16' on ranks [1]"
    )
    assert len(ranks.run(2, load_own, llama, [{"dtype": torch.float32}, {}])) == 2


def test_expert_parallel_on_one_rank(ranks, tmp_path):
    tiny_model("mixtral", num_local_experts=4).save_pretrained(tmp_path)
    outcomes = ranks.attempt(2, load_own, tmp_path, [{}, {"expert_parallel": True}])
    assert_refused(outcomes, "expert_parallel is False on rank 0, but True on ranks [1]")


def load_with_new_option(group, source):
    field = ("novelty", int, group.rank)
    options = dataclasses.make_dataclass(
        "B", [field], bases=(pretrained.BuildOptions,), frozen=True
    )
    with mock.patch.object(pretrained, "BuildOptions", options):
        load_own(group, source)


def test_a_new_build_option_is_compared_unasked(ranks, llama):
    assert_refused(ranks.attempt(2, load_with_new_option, llama), "novelty is 0 on rank 0, but 1")


def load_on_own_device(group, source):
    with mock.patch.object(pretrained, "choose_device", torch.device):
        load_own(group, source, [{}, {"device": "meta"}])


def test_devices_of_different_types(ranks, llama):
    assert_refused(ranks.attempt(2, load_on_own_device, llama), "device is 'cpu' on rank 0")


def reload_own(group, source, sources, options=({}, {})):
    model = shardload.from_pretrained(source, group=group, device="cpu")
    shardload.reload(model, sources[group.rank], **options[group.rank])


def test_generation_config(ranks, llama, tmp_path):
    copy = shutil.copytree(llama, tmp_path / "copy")
    edit_json(copy / "generation_config.json", transformers_version="0.1")
    assert len(ranks.run(2, load_own, [llama, copy])) == 2
    edit_json(copy / "generation_config.json", eos_token_id=5)
    message = "generation_config.json: eos_token_id is absent on rank 0, but 5 on ranks [1]"
    assert_refused(ranks.attempt(2, load_own, [llama, copy]), message)
    assert_refused(ranks.attempt(2, reload_own, llama, [llama, copy]), message)
    (copy / "generation_config.json").unlink()
    assert_refused(ranks.attempt(2, load_own, [llama, copy]), "generation_config.json", "absent")


def test_the_options_of_a_reload(ranks, llama):
    outcomes = ranks.attempt(2, reload_own, llama, [llama] * 2, [{"force": True}, {}])
    assert_refused(outcomes, "force is True on rank 0, but False")


def generate_own(group, source, calls):
    model, outcomes = shardload.from_pretrained(source, group=group, device="cpu"), []
    for call in calls:
        options = {"token_ids": [1, 2], "max_tokens": 2, **(call if group.rank else {})}
        try:
            outcomes.append(shardload.generate(model, **options).token_ids)
        except CheckpointError as error:
            outcomes.append(str(error))
    return outcomes


def test_prompts_and_sampling_settings(ranks, llama):
    calls = [{"token_ids": [1, 3]}, {"max_tokens": 3}, {"temperature": 0.5}, {"seed": 7}]
    first, second = ranks.run(2, generate_own, llama, calls)
    assert first == second and len(first[3]) == 2
    for name, message in zip(("the prompt", "max_tokens", "temperature"), first, strict=False):
        assert f"- {name}" in message and "on ranks [1] is not that of rank 0" in message


def test_the_tokenizers_of_a_pipeline(tmp_path):
    folder = Path(__file__).parents[1] / "tools/released/folders/convert-pipeline"
    copy = shutil.copytree(folder, tmp_path / "copy")
    edit_json(copy / "tokenizer_2/tokenizer_config.json", model_max_length=7)
    opened = map(shardload.open_checkpoint, (folder, copy))
    (line,) = differences([plain(terms_of(torch.nn.Module(), each)) for each in opened])
    assert line.startswith("tokenizer_2: tokenizer_config.json is")


def load_own_layer(group, file):
    dtype = (torch.float16, torch.bfloat16)[group.rank]
    shardload.load_model(RowParallelLinear(4, 4, bias=False, group=group, dtype=dtype), file)


def test_layers_that_the_caller_built(ranks, tmp_path):
    torch.save({"weight": torch.ones(4, 4)}, tmp_path / "layer.pt")
    outcomes = ranks.attempt(2, load_own_layer, tmp_path / "layer.pt")
    assert_refused(outcomes, "RowParallelLinear(torch.float16)", "(torch.bfloat16)")


def load_with_versions(group, source, versions):
    with mock.patch.object(checks, "versions", lambda: versions[group.rank]):
        return load_own(group, source).warnings


def test_our_version_must_match_and_a_library_should(ranks, llama):
    outcomes = ranks.attempt(2, load_with_versions, llama, [("1", {}), ("2", {})])
    assert_refused(outcomes, "shardload is '1' on rank 0, but '2'")
    versions = [("1", {"torch": "2.1", "diffusers": "1"}), ("1", {"torch": "2.2"})]
    for warnings in ranks.run(2, load_with_versions, llama, versions):
        assert "torch is '2.1' on rank 0, but '2.2'" in warnings["ranks"]
        assert "diffusers" not in warnings["ranks"]


def test_values_become_the_same_json_in_every_process():
    values = {"set": {"b", "a"}, "float": 1.0, "nan": float("nan"), "object": object(), "f": plain}
    expected = {"set": ["a", "b"], "float": 1, "nan": "nan", "object": "object", "f": "plain"}
    assert json.loads(json.dumps(plain(values))) == expected
    assert differences([{"a": 1}, {"a": 2}, {"a": 1}, {"a": 2}]) == [
        "a is 1 on rank 0, but 2 on ranks [1, 3]"
    ]


def load_with_room(group, source, room, swap=0, **options):
    with free_memory(room, swap):
        return load_own(group, source, [options] * 2)


def test_the_ranks_of_a_machine_share_its_memory(ranks, llama):
    needed = sum(report.bytes_held for report in ranks.run(2, load_own, llama))
    room = needed * 3 // 4
    outcomes = ranks.attempt(2, load_with_room, llama, room)
    assert_refused(outcomes, "the model needs", "use the dtype bfloat16", "over 2 such machines")
    assert len(ranks.run(2, load_with_room, llama, room, dtype="bfloat16")) == 2
    assert len(ranks.run(2, load_with_room, llama, room, swap=needed)) == 2


def test_the_limit_of_a_slurm_job_counts(llama, tmp_path, monkeypatch):
    (job := tmp_path / "slurm/job_7/step_0").mkdir(parents=True)
    (tmp_path / "cgroup").write_text("0::/slurm/job_7/step_0\n")
    files = {"max": 9000, "current": 10, "stat": "active_file 0\ninactive_file 0"}
    for name, content in (files | {"swap.max": 0, "swap.current": 0}).items():
        (job.parent / f"memory.{name}").write_text(f"{content}\n")
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "cgroup")
    with pytest.raises(CheckpointError, match=r"limit of the container or job.*MEMORY_CHECK=0"):
        shardload.from_pretrained(llama, device="cpu")
    monkeypatch.setenv("SHARDLOAD_MEMORY_CHECK", "0")
    assert shardload.from_pretrained(llama, device="cpu").load_report.bytes_held > 9000


def test_caches_that_give_way_count_as_free(tmp_path, monkeypatch):
    files = {
        "arcstats": "9 1 0x01 123 33456 1 2\nname type data\nc_min 4 1000\nsize 4 6000",
        "memory.max": "900",
        "memory.current": "800",
        "memory.stat": "active_file 1\ninactive_file 2\nslab_reclaimable 600",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(f"{content}\n")
    paths = {"_ZFS_STATISTICS": "arcstats", "_CGROUP": "", "_MEMBERSHIP": ""}
    for constant, name in paths.items():
        monkeypatch.setattr(host, constant, tmp_path / name)
    with free_memory(1024):
        assert sorted(host.memory_pools().values()) == [703, 6024]


def load_unsplit(group, source):
    model = tiny_model("llama")
    return shardload.load_model(model, source, group=group).bytes_read


def test_a_damaged_file_that_the_load_does_not_use_is_only_compared(ranks, llama, tmp_path):
    copy = shutil.copytree(llama, tmp_path / "copy")
    (copy / "generation_config.json").write_text("{")
    assert all(ranks.run(2, load_unsplit, copy))


def test_tasks_of_srun_that_are_not_ranks_are_warned(llama, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")  # A batch script has this too.
    assert not shardload.from_pretrained(llama).load_report.warnings
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.warns(UserWarning, match="each of its 4 tasks loads a whole model"):
        assert "srun" in shardload.from_pretrained(llama).load_report.warnings
    assert not load_own(shardload.ParallelGroup(), llama).warnings
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert not shardload.from_pretrained(llama).load_report.warnings
