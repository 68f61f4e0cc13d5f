"""`verify` and `--verify`."""

import hashlib
import json
import subprocess
import sys
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardload
from shardload.loader.tools import scan
from shardload.loader.tools.verify import verify
from support import cli, cli_process

WEIGHTS = "model.safetensors"


def write_sums(folder):
    names = sorted(path.name for path in folder.iterdir())
    (folder / "SHA256SUMS").write_bytes(subprocess.check_output(["sha256sum", *names], cwd=folder))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-4] ^= 1  # The lowest of the last float32.
    path.write_bytes(data)


def verdict_on(source, *options):
    result = cli("verify", source, "--json", *options)
    verdict = json.loads(result.stdout)
    assert verdict["ok"] == (result.returncode == 0) == (not verdict["problems"])
    return verdict


def test_a_flipped_bit_is_found_with_a_digest_and_admitted_without(llama):
    write_sums(llama)
    verdict = verdict_on(llama)
    assert (verdict["ok"], verdict["unchecked"], verdict["warnings"]) == (True, [], [])
    assert [file["matches"] for file in verdict["files"]] == [True] * 3
    assert verdict["tensors_scanned"] == len(load_file(llama / WEIGHTS))
    flip_a_bit(llama / WEIGHTS)
    (problem,) = verdict_on(llama)["problems"]
    assert f"{WEIGHTS} does not have the digest that SHA256SUMS gives it" in problem
    assert "DIFFERS from SHA256SUMS" in cli("verify", llama).stdout
    (llama / "SHA256SUMS").unlink()
    result = cli("verify", llama)
    assert result.returncode == 0
    assert f"not checked: no digest is known for '{WEIGHTS}'" in result.stdout


def test_a_zero_filled_tail(llama):
    write_sums(llama)
    (llama / WEIGHTS).write_bytes((llama / WEIGHTS).read_bytes()[:-5000] + bytes(5000))
    assert not verdict_on(llama)["ok"]
    (llama / "SHA256SUMS").unlink()
    assert "zero bytes, as after a failed copy" in verdict_on(llama)["problems"][0]


def test_zeros_that_cross_tensors_are_damage_and_whole_rows_are_not(tmp_path):
    tensors = {name: torch.rand(64, 300) + 1 for name in "abc"}
    tensors["a"][10:40] = tensors["c"][30:] = 0
    save_file(tensors, tmp_path / WEIGHTS)
    verdict = verdict_on(tmp_path)
    assert verdict["ok"] and "ends in at least 4,096 zero bytes" in verdict["warnings"][0]
    with (tmp_path / WEIGHTS).open("r+b") as file:
        file.seek(18 * 4096)
        file.write(bytes(3 * 4096))
    assert "in 'a', 'b'" in verdict_on(tmp_path)["problems"][0].replace(" and", ",")


def test_structure(llama):
    (llama / WEIGHTS).write_bytes((llama / WEIGHTS).read_bytes()[:-1])
    result = cli("verify", llama)
    assert result.returncode == 1
    assert "is truncated" in result.stderr


@pytest.mark.parametrize(
    "dtype",
    [
        *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"),
        *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
    ],
)
def test_nan_and_infinity_are_counted_as_torch_counts_them(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(scan, "CHUNK_BYTES", 3000)
    dtype, generator = getattr(torch, dtype), torch.Generator().manual_seed(0)
    noise = torch.randint(256, (200, 100 * dtype.itemsize), generator=generator).byte().view(dtype)
    noise[-1, -2:] = torch.tensor([torch.inf, -torch.inf]).to(dtype)
    out_of_range = torch.tensor(
        [torch.finfo(dtype).min, torch.finfo(dtype).max], dtype=torch.float64
    )
    tensors = {"noise": noise, "extremes": out_of_range.to(dtype), "empty": noise[:0].clone()}
    save_file(tensors, tmp_path / WEIGHTS)
    count = (~noise.double().isfinite()).sum().item()
    expected = f"'noise' is NaN or infinite in {count:,} of its values"
    assert verdict_on(tmp_path)["problems"] == [expected]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e5m2, torch.float32])
def test_a_mask_may_be_infinite_but_not_nan(tmp_path, dtype):
    values = {"attention.masked_bias": -torch.inf, "clip.max": torch.inf, "attn_mask": torch.nan}
    save_file({name: torch.tensor([v]).to(dtype) for name, v in values.items()}, tmp_path / WEIGHTS)
    assert verdict_on(tmp_path)["problems"] == ["'attn_mask' is NaN or infinite in 1 of its values"]


def test_views_of_a_torch_file_are_scanned_where_they_look(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "CHUNK_BYTES", 200)
    base = torch.ones(30, 20)
    base[17, 3] = torch.nan
    views = {"with": base.T[3::2], "without": base[:, 4:], "repeated": base[17, 3].expand(9, 9)}
    torch.save(views | {"steps": torch.tensor(5)}, tmp_path / "model.pt")
    verdict = verdict_on(tmp_path / "model.pt")
    assert [problem.split()[0] for problem in verdict["problems"]] == ["'repeated'", "'with'"]
    assert any("int64" in text for text in verdict["unchecked"])
    assert verdict_on(tmp_path / "model.pt", "--ignore", "with", "--ignore", "repeated")["ok"]


def test_a_torch_file_that_was_zipped_again_is_scanned(tmp_path):
    torch.save({"w": torch.tensor([1, torch.inf])}, tmp_path / "stored.pt")
    with (
        zipfile.ZipFile(tmp_path / "stored.pt") as old,
        zipfile.ZipFile(tmp_path / "deflated.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    problems = verdict_on(tmp_path / "deflated.pt")["problems"]
    assert problems == ["'w' is NaN or infinite in 1 of its values"]


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        ("{digest} *{name}\n", "utf-8"),
        ("# Made by hand\r\n\r\n{upper}  .\\{name} \r\n", "utf-8-sig"),
        ("{digest}\t./{name}", "utf-16"),
        ("SHA256 ({name}) = {digest}\n", "utf-8"),
        ("SHA2-256({name})= {digest}\n", "utf-8"),
    ],
)
def test_sums_as_tools_and_editors_write_them(llama, line, encoding):
    digest = hashlib.sha256((llama / WEIGHTS).read_bytes()).hexdigest()
    text = line.format(digest=digest, upper=digest.upper(), name=WEIGHTS)
    (llama / "SHA256SUMS").write_bytes(text.encode(encoding))
    assert [file["matches"] for file in verdict_on(llama)["files"]] == [True]


def test_sums_that_are_wrong_or_name_other_files(llama):
    (llama.parent / "outside.json").write_text("{}")
    (llama / "SHA256SUMS").write_text(f"{'0' * 64}  ../outside.json\n{'0' * 64}  gone.json\n")
    verdict = verdict_on(llama)
    assert verdict["ok"]
    assert verdict["unchecked"][1].endswith("checkpoint: '../outside.json', 'gone.json'")
    (llama / "SHA256SUMS").write_text(f"\n{'0' * 32}  {WEIGHTS}\n")
    assert "line 2 is not a SHA-256" in cli("verify", llama).stderr


@pytest.fixture
def damaged_shards(tmp_path):
    for number in range(5):
        save_file({f"w{number}": torch.tensor([torch.nan, 1])}, tmp_path / f"{number}.safetensors")
    write_sums(tmp_path)
    for path in tmp_path.glob("*.safetensors"):
        flip_a_bit(path)
    return shardload.open_checkpoint(tmp_path)


def test_shares_divide_the_work_and_miss_none_of_it(damaged_shards):
    shares = [verify(damaged_shards, share=(part, 3)).problems for part in range(3)]
    assert [len(found) for found in shares] == [4, 4, 2]
    assert sorted(p for found in shares for p in found) == sorted(verify(damaged_shards).problems)


def test_progress_can_stop_it(damaged_shards):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        verify(damaged_shards, interrupt)


def test_the_flag_checks_before_a_load(llama):
    result = cli("load", llama, "--verify")
    assert result.returncode == 0
    assert "not checked: no digest is known" in result.stderr
    write_sums(llama)
    flip_a_bit(llama / WEIGHTS)
    assert cli("load", llama).returncode == 0
    result = cli_process("load", llama, "--verify", "--tp", 2, "--device", "cpu")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.count("does not have the digest") == 1
    assert "Traceback" not in result.stderr


def test_the_flag_checks_everything_where_a_script_set_no_rank(llama, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "-1")
    write_sums(llama)
    flip_a_bit(llama / WEIGHTS)
    result = cli("load", llama, "--verify", "--device", "cpu")
    assert result.returncode == 1
    assert "does not have the digest" in result.stderr


def test_verify_does_not_import_torch(llama):
    command = [sys.executable, "-X", "importtime", "-m", "shardload", "verify", llama]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "numpy" in modules
    assert "torch" not in modules
