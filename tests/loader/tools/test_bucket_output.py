"""convert, merge and save, with a bucket as the output."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import shardload
from adapter_support import logits_of, train
from mock_store import BUCKET, Fault
from shardload import CheckpointError
from shardload.loader.core.waiting import wait_until
from shardload.loader.tools import bucket_output
from support import assert_close, cli, our_logits, reference_logits, tiny_model

OUT = f"s3://{BUCKET}/out"


def pulled_logits(store, tmp_path):
    return reference_logits(AutoModelForCausalLM.from_pretrained(store.pull("out", tmp_path / "p")))


def uploaded(store):
    return [key for change, key in store.changes if change == "put" and ".partial" not in key]


@pytest.fixture
def large(tmp_path):
    """More than one part of an upload."""
    save_file({"w": torch.arange(9e6)}, tmp_path / "model.safetensors")
    return shardload.open_checkpoint(tmp_path / "model.safetensors")


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_the_index_and_the_config_come_last(store, llama, llama_reference, tmp_path, scheme):
    done = cli("convert", llama, "--output", store.address(scheme, "out"), "--max-shard-size=30KB")
    assert done.returncode == 0, done.stderr
    assert uploaded(store)[-2:] == ["out/model.safetensors.index.json", "out/config.json"]
    assert sorted(store.objects) == sorted(uploaded(store))
    assert_close(pulled_logits(store, tmp_path), reference_logits(llama_reference))


@pytest.mark.parametrize("as_torch", [False, True])
def test_a_merge_from_bucket_to_bucket(store, llama, llama_reference, tmp_path, as_torch):
    if as_torch:
        (llama / "model.safetensors").unlink()
        torch.save(llama_reference.state_dict(), llama / "pytorch_model.bin")
    expected = logits_of(train(llama_reference, tmp_path / "lora"))
    base, lora = store.push("base", llama), store.push("lora", tmp_path / "lora")
    done = cli("merge", base, "--adapter", lora, "--output", OUT)
    assert done.returncode == 0, done.stderr
    assert_close(pulled_logits(store, tmp_path), expected)


@pytest.mark.parametrize("scheme", ["s3", "az"])
def test_a_large_file_goes_up_in_parts_which_are_tried_again(store, large, tmp_path, scheme):
    faults = [Fault(503), Fault(reset=True)]

    def is_part(request):
        return "partNumber" in request.query or "blockid" in request.query

    store.fault = lambda request: faults.pop() if faults and is_part(request) else None
    large.save(store.address(scheme, "out"))
    assert sum(map(is_part, store.requests)) == 3 + 2
    written = load_file(store.pull("out", tmp_path / "p") / "model.safetensors")
    assert torch.equal(written["w"], torch.arange(9e6))


def test_an_interrupted_upload_leaves_nothing(store, large):
    def progress(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        large.save(OUT, progress=progress)
    assert wait_until(lambda: not store.uploads, 60)
    assert not store.objects


@pytest.mark.parametrize(("scheme", "copies"), [("s3", 1), ("s3", 0), ("gs", 1), ("az", 1)])
def test_overwriting_keeps_other_files(
    store, llama, llama_reference, tmp_path, monkeypatch, scheme, copies
):
    monkeypatch.setattr(bucket_output, "MAX_COPY_BYTES", copies << 30)
    checkpoint = shardload.open_checkpoint(llama)
    checkpoint.save(OUT, dtype="float16", max_shard_bytes=20_000)
    store.put("out/notes.txt", b"mine")
    with pytest.raises(CheckpointError, match="exists; give a new folder"):
        checkpoint.save(OUT)
    with pytest.raises(CheckpointError, match="holds the input"):
        shardload.open_checkpoint(OUT).save(OUT, overwrite=True)
    store.changes.clear()
    files = checkpoint.save(store.address(scheme, "out"), overwrite=True)
    assert sorted(store.objects) == sorted(f"out/{name}" for name in [*files, "notes.txt"])
    visible = [change for change in store.changes if ".partial" not in change[1]]
    assert (visible[0], visible[-1]) == (("delete", "out/config.json"), ("put", "out/config.json"))
    assert_close(pulled_logits(store, tmp_path), reference_logits(llama_reference))


def test_a_failure_leaves_the_earlier_model(store, llama):
    store.push("out", llama)
    before = dict(store.objects)
    store.fault = lambda r: Fault(403) if r.method == "PUT" and "00002-of" in r.key else None
    with pytest.raises(CheckpointError, match="is denied"):
        shardload.open_checkpoint(llama).save(OUT, overwrite=True, max_shard_bytes=30_000)
    assert store.objects == before


def test_at_every_moment_of_an_overwrite_one_model_is_whole_and_none_is_mixed(
    store, llama, tmp_path
):
    def in_bucket():
        return {key.removeprefix("out/"): data for key, data in store.objects.items()}

    tiny_model(seed=1).save_pretrained(tmp_path / "old")
    shardload.open_checkpoint(tmp_path / "old").save(OUT, max_shard_bytes=60_000)
    old, moments = in_bucket(), []
    store.fault = lambda request: moments.append(in_bucket())
    shardload.open_checkpoint(llama).save(OUT, overwrite=True, max_shard_bytes=60_000)
    new = in_bucket()
    assert old.keys() == new.keys() and old != new
    for files in moments:
        placed = {name: data for name, data in files.items() if "/" not in name}
        drafted = {name.partition("/")[2]: data for name, data in files.items() if "/" in name}
        assert placed.items() <= old.items() or placed.items() <= new.items()
        if placed not in (old, new):
            assert "config.json" not in placed and drafted.items() >= new.items()


def test_what_a_failed_overwrite_leaves_loads_and_outlives_another_failure(
    store, llama, llama_reference
):
    store.push("out", llama)
    checkpoint = shardload.open_checkpoint(llama)
    store.fault = lambda r: Fault(403) if r.method == "PUT" and ".partial" not in r.key else None
    with pytest.raises(CheckpointError, match="the whole new model is in") as raised:
        checkpoint.save(OUT, overwrite=True)
    draft = re.search(r"is in (\S+);", str(raised.value))[1]
    with pytest.raises(CheckpointError, match="is denied"):
        checkpoint.save(OUT, overwrite=True)
    store.fault = lambda request: None
    with pytest.raises(CheckpointError, match="holds the input"):
        shardload.open_checkpoint(draft).save(OUT, overwrite=True)
    assert_close(our_logits(None, draft), reference_logits(llama_reference))
    files = checkpoint.save(OUT, overwrite=True)
    assert sorted(store.objects) == [f"out/{name}" for name in files]


def test_the_draft_stays_while_a_copy_is_unfinished(store, llama, monkeypatch):
    store.push("out", llama)
    monkeypatch.setattr(bucket_output, "_COPY_SECONDS", 0.0)

    def begin_only(request):
        if "x-amz-copy-source" in request.headers and request.key.endswith(".safetensors"):
            store.put(request.key, b"")
            return Fault(body=b"<Result></Result>")
        return None

    store.fault = begin_only
    with pytest.raises(CheckpointError, match=r"did not finish copying .* whole new model is in"):
        shardload.open_checkpoint(llama).save(OUT, overwrite=True)
    assert "out/config.json" not in store.objects


@pytest.fixture
def rival(tmp_path, monkeypatch):
    """Another model. Writers give signs of life so often that nobody waits long for one."""
    monkeypatch.setattr(bucket_output, "_PULSE_SECONDS", 0.02)
    tiny_model(seed=1).save_pretrained(tmp_path / "next")
    return shardload.open_checkpoint(tmp_path / "next")


def as_saved(checkpoint, folder):
    files = checkpoint.save(folder, max_shard_bytes=60_000)
    return {f"out/{name}": (folder / name).read_bytes() for name in files}


def overwrite(checkpoint, **options):
    return checkpoint.save(OUT, overwrite=True, max_shard_bytes=60_000, **options)


def hold_first(store, is_held, meanwhile):
    """The server answers that request only after `meanwhile`. Returns its future, in a list."""
    futures, once = [], threading.Lock()

    def fault(request):
        if is_held(request) and once.acquire(blocking=False):
            with ThreadPoolExecutor(1) as pool:
                futures.append(pool.submit(meanwhile))

    store.fault = fault
    return futures


def is_copy(request):
    return "x-amz-copy-source" in request.headers and "00002-of" in request.key


def is_delete(request):
    return request.method == "DELETE" or "delete" in request.query


def is_upload(request):
    return request.method == "PUT" and "00002-of" in request.key


@pytest.mark.parametrize("is_held", [is_copy, is_delete, is_upload])
def test_a_second_writer_fails_while_the_first_lives(store, llama, rival, tmp_path, is_held):
    if is_held is not is_upload:
        store.push("out", llama)
    first = shardload.open_checkpoint(llama)
    second = hold_first(store, is_held, lambda: overwrite(rival))
    overwrite(first)
    with pytest.raises(CheckpointError, match="another process is writing"):
        second[0].result()
    assert store.objects == as_saved(first, tmp_path / "expected")


def test_of_two_writers_that_begin_together_one_succeeds(store, llama, rival, tmp_path):
    both, marks = threading.Barrier(2), []

    def fault(request):
        if request.method == "PUT" and request.key.endswith("/writing"):
            store.put(request.key, b"")
            marks.append(both.wait(60))

    store.fault = fault
    models = [shardload.open_checkpoint(llama), rival]
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(overwrite, model) for model in models]
    winners = [model for model, job in zip(models, jobs, strict=True) if not job.exception()]
    assert len(marks) == 2
    assert store.objects in [as_saved(m, tmp_path / str(n)) for n, m in enumerate(winners)]


@pytest.mark.parametrize("moment", ["writing afresh", "drafting", "copying"])
def test_a_writer_that_was_taken_for_dead_leaves_its_successor_alone(
    store, llama, rival, tmp_path, monkeypatch, moment
):
    monkeypatch.setattr(bucket_output, "_PULSE_SECONDS", 3600)
    monkeypatch.setattr(bucket_output, "_SILENCE_SECONDS", -1)
    if moment != "writing afresh":
        store.push("out", llama)
    done = []

    def progress(*_):
        if moment != "copying" and not done:
            done.append(overwrite(rival))

    hold_first(store, lambda r: moment == "copying" and is_copy(r), lambda: overwrite(rival))
    with pytest.raises(CheckpointError, match="another process is writing"):
        overwrite(shardload.open_checkpoint(llama), progress=progress)
    assert store.objects == as_saved(rival, tmp_path / "expected")


@pytest.mark.parametrize("is_new", [True, False])
def test_after_a_kill_at_any_moment_the_next_run_succeeds(
    store, llama, tmp_path, monkeypatch, is_new
):
    monkeypatch.setattr(bucket_output, "_SILENCE_SECONDS", -1)
    checkpoint, moments = shardload.open_checkpoint(llama), {}
    if not is_new:
        store.push("out", llama)
    store.fault = lambda request: moments.update({frozenset(store.objects): dict(store.objects)})
    overwrite(checkpoint)
    store.fault, expected = lambda request: None, as_saved(checkpoint, tmp_path / "expected")
    assert len(moments) > 6
    for objects in moments.values():
        store.objects = objects
        overwrite(checkpoint)
        assert store.objects == expected


def test_what_a_killed_writer_left_needs_overwrite(store, llama):
    store.put("out/.partial-0123456789abcdef/writing", b"")
    store.put("out/tokenizer.json", b"{}")
    checkpoint = shardload.open_checkpoint(llama)
    with pytest.raises(CheckpointError, match="exists"):
        checkpoint.save(OUT)
    files = checkpoint.save(OUT, overwrite=True)
    assert sorted(store.objects) == [f"out/{name}" for name in files]


def test_a_trainer_s_state_stays_and_an_adapter_is_refused(store, llama):
    store.push("out", llama)
    store.put("out/optimizer.pt", b"mine")
    checkpoint = shardload.open_checkpoint(llama)
    overwrite(checkpoint)
    store.put("out/adapter_config.json", b"{}")
    store.put("out/adapter_model.safetensors", b"mine")
    before = dict(store.objects)
    with pytest.raises(CheckpointError, match=r"'adapter_model\.safetensors', beside which"):
        overwrite(checkpoint)
    assert store.objects == before and "out/optimizer.pt" in before


def test_a_folder_of_other_things_is_not_replaced(store, llama):
    store.put("out/backup.tar", b"mine")
    with pytest.raises(CheckpointError, match="holds no checkpoint"):
        shardload.open_checkpoint(llama).save(OUT, overwrite=True)
