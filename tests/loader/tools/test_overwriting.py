"""Writing into a folder that holds other files, and outputs that are no paths."""

import errno
import fcntl
import multiprocessing
import os
import shutil
import signal
import stat
import struct
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from shardload import CheckpointError, open_checkpoint
from shardload.loader.tools import output as output_module
from support import assert_close, cli, our_logits, reference_logits, tiny_model

RELEASED = Path(__file__).parent / "released" / "folders"
OTHERS = """optimizer.pt epoch1.ckpt model-epoch2.ckpt train.py README.md LICENSE ranker.model
    training_args.bin .git/HEAD checkpoint-500/model.safetensors logs/config.json"""


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def add(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    return {name: name.encode() for name in names}


@pytest.fixture
def run(tmp_path):
    """An earlier model, in shards and with a tokenizer."""
    tiny_model(seed=1).save_pretrained(tmp_path / "run", max_shard_size="30kB")
    add(tmp_path / "run", ["tokenizer.json", "SHA256SUMS", "pytorch_model.bin"])
    return tmp_path / "run"


@pytest.mark.parametrize("verb", ["convert", "merge"])
def test_only_the_earlier_model_is_replaced(verb, run, llama, tmp_path):
    others, flags = add(run, OTHERS.split()), []
    if verb == "merge":
        shapes = {"A": (2, 27), "B": (37, 2)}
        factors = {f"lm_head.lora_{k}.weight": torch.ones(shape) for k, shape in shapes.items()}
        save_file(factors, tmp_path / "lora.safetensors")
        flags = ["--adapter", tmp_path / "lora.safetensors", "--lora-alpha", 0.01]
    assert cli(verb, llama, "--output", tmp_path / "fresh", *flags).returncode == 0
    result = cli(verb, llama, "--output", run, "--overwrite", *flags)
    assert result.returncode == 0 and "'model-epoch2.ckpt' is kept" in result.stderr
    assert contents(run) == contents(tmp_path / "fresh") | others
    assert not list(tmp_path.glob(".*"))
    reference = AutoModelForCausalLM.from_pretrained(run)
    assert_close(our_logits(None, run), reference_logits(reference))


def test_files_inside_a_pipeline_s_components_stay(tmp_path):
    output = shutil.copytree(RELEASED / "merge-pipeline", tmp_path / "out")
    others = add(output, ["transformer/optimizer.pt", "samples/1.png"])
    source = open_checkpoint(RELEASED / "convert-pipeline", ignore="vae")
    source.save(tmp_path / "fresh")
    source.save(output, overwrite=True)
    assert contents(output) == contents(tmp_path / "fresh") | others
    assert not (output / "vae").exists()


def test_a_file_that_would_hide_the_new_model_is_refused(tmp_path):
    base = shutil.copytree(RELEASED / "merge-torch", tmp_path / "base")
    output = shutil.copytree(base, tmp_path / "out")
    save_file({"a": torch.ones(1)}, output / "best.safetensors")
    factors = {"A": torch.ones(2, 8), "B": torch.ones(8, 2)}
    lora = {f"model.layers.0.self_attn.q_proj.lora_{k}.weight": v for k, v in factors.items()}
    save_file(lora, adapter := tmp_path / "lora.safetensors")
    before = contents(tmp_path)
    flags = ["--adapter", adapter, "--lora-alpha", 1, "--overwrite"]
    result = cli("merge", base, "--output", output, *flags)
    assert result.returncode == 1 and "'best.safetensors', beside which" in result.stderr
    assert contents(tmp_path) == before


def test_a_failure_at_any_step_puts_the_earlier_model_back(run, llama, tmp_path, monkeypatch):
    add(run, ["train.py"])
    before, rename, steps = contents(tmp_path), Path.rename, []

    def failing(path, destination):
        steps.append(path)
        if len(steps) == failure:
            raise OSError(5, "Input/output error")
        return rename(path, destination)

    monkeypatch.setattr(Path, "rename", failing)
    for failure in range(1, len(os.listdir(run)) + len(os.listdir(llama))):  # noqa: B007
        steps.clear()
        with pytest.raises(CheckpointError, match="Input/output error"):
            open_checkpoint(llama).save(run, overwrite=True)
        assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "names", ["model.fp16.safetensors", "adapter_config.json adapter_model.bin"]
)
def test_what_a_load_could_combine_with_the_new_model_is_refused(names, run, llama, tmp_path):
    add(run, names.split())
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match=f"'{names.split()[-1]}', beside which"):
        open_checkpoint(llama).save(run, overwrite=True)
    assert contents(tmp_path) == before


def before_rename(monkeypatch, number, action):
    rename, steps = Path.rename, []

    def counted(path, destination):
        steps.append(path)
        if len(steps) == number:
            action()
        return rename(path, destination)

    monkeypatch.setattr(Path, "rename", counted)


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_second_writer_fails_while_the_first_moves_files(
    has_locks, run, llama, tmp_path, monkeypatch
):
    def no_lock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def second():
        with pytest.raises(CheckpointError, match="another process is writing"):
            open_checkpoint(llama, prefix="lm_head").save(run, overwrite=True)
        refusals.append(True)

    others, refusals = add(run, ["train.py"]), []
    open_checkpoint(llama).save(tmp_path / "fresh", max_shard_bytes=60_000)
    monkeypatch.setattr(output_module, "_LOCK_SECONDS", 0)
    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", no_lock)
    before_rename(monkeypatch, len(os.listdir(run)) + 4, second)
    open_checkpoint(llama).save(run, overwrite=True, max_shard_bytes=60_000)
    assert refusals and contents(run) == contents(tmp_path / "fresh") | others
    assert not list(tmp_path.glob(".*"))


def killed_at(number, source, output):
    def save():
        before_rename(pytest.MonkeyPatch(), number, lambda: os.kill(os.getpid(), signal.SIGKILL))
        open_checkpoint(source).save(output, overwrite=True)

    writer = multiprocessing.get_context("fork").Process(target=save)
    writer.start()
    writer.join()
    return writer.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("others", [["train.py"], []])
def test_after_a_kill_at_any_rename_the_next_run_succeeds(others, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(output_module, "exchange_paths", lambda a, b: False)  # As on NFS.
    run, new = tmp_path / "run", open_checkpoint(llama)
    new.save(tmp_path / "fresh")
    for number in range(1, 100):
        open_checkpoint(llama, prefix="lm_head").save(run, overwrite=True)
        kept, before = add(run, others), contents(run)
        run.chmod(0o700)
        if not killed_at(number, llama, run):
            break
        assert not any(mode_of(path) & 0o77 for path in tmp_path.glob(".*-*"))
        if number % 2:  # Even a run that is refused puts the earlier model back.
            with pytest.raises(CheckpointError, match="exists"):
                new.save(run)
            assert contents(run) == before
        new.save(run, overwrite=True)
        assert contents(run) == contents(tmp_path / "fresh") | kept
        assert not list(tmp_path.glob(".*"))
    assert 8 < number < 99


def test_what_was_written_after_a_kill_is_not_undone(run, llama, tmp_path):
    add(run, ["train.py"])
    assert killed_at(len(os.listdir(run)) + 2, llama, run)
    shutil.copytree(llama, run, copy_function=shutil.copyfile, dirs_exist_ok=True)
    os.utime(run / "config.json", (2**32, 2**32))
    before = contents(run)
    with pytest.raises(CheckpointError, match="exists"):
        open_checkpoint(llama).save(run)
    assert contents(run) == before


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize("others", [["train.py"], []])
@pytest.mark.parametrize(("folder", "files"), [(0o700, 0o644), (0o755, 0o600), (0o2770, 0o660)])
def test_the_output_has_the_rights_of_what_it_replaces(
    folder, files, others, run, llama, tmp_path, umask
):
    add(run, others)
    group = 4242 if os.geteuid() == 0 else max(os.getgroups(), default=os.getegid())
    for path in (*run.iterdir(), run):
        os.chown(path, -1, group)
        path.chmod(folder if path == run else files)
    drafts = set()
    open_checkpoint(llama).save(
        run, overwrite=True, progress=lambda *_: drafts.update(map(mode_of, tmp_path.glob(".*")))
    )
    assert drafts == {0o700} and mode_of(run) == folder
    assert {mode_of(path) for path in run.iterdir()} == {files}
    assert {path.stat().st_gid for path in (*run.iterdir(), run)} == {group}


def test_new_empty_and_partly_private_folders(run, llama, tmp_path, umask):
    (tmp_path / "empty").mkdir(0o700)
    for path in run.iterdir():
        path.chmod(0o600 if path.suffix == ".safetensors" else 0o644)
    for name in ("new", "empty", "run"):
        open_checkpoint(llama).save(tmp_path / name, overwrite=name == "run")
    paths = ("new", "new/config.json", "empty", "run/config.json", "run/model.safetensors")
    assert [mode_of(tmp_path / path) for path in paths] == [0o755, 0o644, 0o700, 0o644, 0o600]


def test_a_group_that_cannot_be_kept_loses_its_rights(run, llama, monkeypatch):
    if os.geteuid():
        pytest.skip("only root can give a folder to a foreign group")
    os.chown(run, -1, 4242)
    run.chmod(0o750)
    monkeypatch.setattr(os, "chown", lambda *_: os.stat("/nonexistent"))
    open_checkpoint(llama).save(run, overwrite=True)
    assert mode_of(run) == 0o700


def test_access_lists_are_kept_and_none_is_gained(run, llama, tmp_path):
    # Everything for the owner, and for the user 4242 the right to read.
    entries = [(1, 7, -1), (2, 5, 4242), (4, 0, -1), (16, 5, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(tmp_path, "system.posix_acl_default", acl)
    except OSError:
        pytest.skip("the file system has no access lists")
    os.setxattr(run, "system.posix_acl_access", acl)
    open_checkpoint(llama).save(run, overwrite=True)
    assert os.getxattr(run, "system.posix_acl_access") == acl
    assert not [name for path in run.iterdir() for name in os.listxattr(path) if "acl" in name]


@pytest.mark.parametrize(
    "address",
    ["ftp://bucket/out", Path("gs://bucket/out"), " HTTPS://example.org/x", "me@host:/data/out"],
)
def test_an_address_is_no_output(address, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match="the output is the address"):
        open_checkpoint(llama).save(address)
    assert "--trace is the address" in cli("load", llama, "--trace", address).stderr
    assert os.listdir(tmp_path) == ["llama"]


def test_a_file_url_and_a_colon_are_paths(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for output in (f"file://{tmp_path}/my%20model", "step:500"):
        open_checkpoint(llama).save(output)
    assert sorted(os.listdir(tmp_path)) == ["llama", "my model", "step:500"]
