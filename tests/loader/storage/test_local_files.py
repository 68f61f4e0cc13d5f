"""Files that are replaced, touched, out of reach or oddly named."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import shardload
from shardload import CheckpointError, open_checkpoint
from shardload._engine import birth_ns
from shardload.loader.storage.local import Identity
from support import cli, edit_json


def unpack(path, value):
    """As from an archive with fixed times. The file stays on its inode, if it has one."""
    save_file({"weight": torch.full((2, 2), value)}, packed := path.with_suffix(".packed"))
    before = path.stat().st_ctime_ns if path.exists() else None
    path.write_bytes(packed.read_bytes())
    os.utime(path, (1, 1))
    while path.stat().st_ctime_ns == before:  # The kernel's clock moves in steps.
        os.utime(path, (1, 1))
    return path


def test_a_reload_sees_new_bytes_under_the_same_inode_size_and_time(tmp_path):
    model = nn.Linear(2, 2, bias=False)
    shardload.load_model(model, first := unpack(tmp_path / "v1.safetensors", 1.0))
    second = unpack(first.rename(tmp_path / "v2.safetensors"), 2.0)
    assert shardload.reload(model, second).bytes_read == 16
    assert model.weight.eq(2).all()
    shardload.reload(model, unpack(second, 3.0))
    assert model.weight.eq(3).all()


def test_an_open_checkpoint_refuses_a_new_file_on_a_reused_inode(tmp_path, monkeypatch):
    path = unpack(tmp_path / "model.safetensors", 1.0)
    if (born := birth_ns(path)) is None:
        pytest.skip("this file system keeps no time of birth")
    of = Identity.of
    monkeypatch.setattr(Identity, "of", lambda status: of(status)._replace(inode=0))
    checkpoint = open_checkpoint(path)
    while birth_ns(path) == born:
        path.unlink()
        unpack(path, 2.0)
    with pytest.raises(CheckpointError, match="changed after its header was read"):
        checkpoint["weight"].read()


def test_chmod_and_links_during_a_load_are_harmless(llama, llama_reference):
    path = llama / "model.safetensors"

    def touch(done, total):
        path.chmod(0o444)
        os.link(path, llama / "backup")
        os.unlink(llama / "backup")

    checkpoint = open_checkpoint(llama)
    before = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == before:
        touch(0, 0)
    model = shardload.from_pretrained(checkpoint, device="cpu", progress=touch)
    assert torch.equal(model.lm_head.weight, llama_reference.lm_head.weight)


@contextlib.contextmanager
def without_privileges():
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize("source", ["{}/closed", "{}/closed/llama", "closed/llama"])
def test_a_closed_folder_is_not_called_missing(llama, source, monkeypatch, hub):
    open_checkpoint(llama)  # Its imports may need the privileges.
    with tempfile.TemporaryDirectory() as top:
        shutil.copytree(llama, f"{top}/closed/llama")
        os.chmod(top, 0o755)
        os.chmod(f"{top}/closed", 0)
        monkeypatch.chdir(top)
        with without_privileges(), pytest.raises(CheckpointError, match="permission denied"):
            open_checkpoint(source.format(top))
        monkeypatch.undo()


def test_a_link_loop_beside_the_model_is_harmless(llama):
    (llama / "loop").symlink_to("loop")
    assert "lm_head.weight" in open_checkpoint(llama)


def test_a_newline_in_a_name_stays_on_one_line(tmp_path):
    (path := tmp_path / "a\nerror: b.safetensors").touch()
    result = cli("inspect", path)
    assert result.stderr.count("\n") == 1 and r"a\nerror: b.safetensors is empty" in result.stderr


def test_an_address_is_not_read_from_a_folder_of_that_name(llama, tmp_path, monkeypatch):
    shutil.copytree(llama, tmp_path / "ftp:" / "host")
    monkeypatch.chdir(tmp_path)
    for source in ("ftp://host", Path("ftp://host")):
        with pytest.raises(CheckpointError, match="ftp:/"):
            open_checkpoint(source)
    assert "lm_head.weight" in open_checkpoint("./ftp:/host")


@pytest.mark.parametrize(
    ("typed", "shown"), [("llama", "llama"), ("llama ", "'llama '"), (["llama"], "['llama']")]
)
def test_inspect_shows_what_is_odd_about_a_model_type(llama, typed, shown):
    edit_json(llama / "config.json", model_type=typed)
    assert cli("inspect", llama).stdout.splitlines()[0] == f"{llama}: {shown}"
