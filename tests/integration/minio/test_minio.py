"""A real store, which checks signatures and versions. `make test-s3` installs it and runs these."""

import json
import subprocess
import sys

import pytest
import torch
from botocore.session import Session
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardload
from minio_server import minio
from mock_store import BUCKET, SECRET, s3_environment, use_environment
from shardload import CheckpointError
from support import DEMO_MODEL, assert_close, cli, our_logits, reference_logits, tiny_model

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Amazon's own, as an independent witness."""
    with minio(tmp_path_factory.mktemp("minio")) as url, pytest.MonkeyPatch.context() as patch:
        use_environment(s3_environment(url), patch)
        yield Session().create_client("s3", "us-east-1", endpoint_url=url)


def upload(client, prefix, folder):
    for path in folder.iterdir():
        client.put_object(Bucket=BUCKET, Key=f"{prefix}/{path.name}", Body=path.read_bytes())
    return f"s3://{BUCKET}/{prefix}"


def keys(client, prefix):
    listing = client.list_objects_v2(Bucket=BUCKET, Prefix=f"{prefix}/")
    return [entry["Key"].removeprefix(f"{prefix}/") for entry in listing["Contents"]]


@pytest.mark.hub
def test_smollm2_is_streamed_into_a_bucket_and_answers_from_it_on_two_ranks(client):
    address = f"s3://{BUCKET}/smollm2"
    done = cli("convert", f"hf://{DEMO_MODEL}", "--output", address, "--max-shard-size=100MB")
    assert done.returncode == 0, done.stderr
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "shardload"]
    flags = ["--device=cpu", "--dtype=float32", f"--prompt={QUESTION}", "--max-tokens=8", "--json"]
    result = json.loads(subprocess.check_output([*torchrun, "generate", address, *flags]))

    chat = [{"role": "user", "content": QUESTION}]
    prompt = AutoTokenizer.from_pretrained(DEMO_MODEL).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(DEMO_MODEL, dtype=torch.float32)
    tokens = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0]
    assert result["token_ids"] == tokens[prompt["input_ids"].shape[1] :].tolist()
    assert "Paris" in result["text"]


@pytest.mark.parametrize("prefix", ["a b+c", "模型 é", "100%25 #1?&=", "[x]~(y)*"])
def test_keys_of_any_characters(client, llama, llama_reference, prefix):
    address = upload(client, prefix, llama)
    assert_close(our_logits(None, address), reference_logits(llama_reference))
    for overwrite in False, True:
        files = shardload.open_checkpoint(address).save(f"{address} 2", overwrite=overwrite)
        assert keys(client, f"{prefix} 2") == files


def test_a_listing_of_several_pages(client, llama, llama_reference):
    for number in range(1010):
        client.put_object(Bucket=BUCKET, Key=f"long/a{number}.log", Body=b"")
    assert_close(our_logits(None, upload(client, "long", llama)), reference_logits(llama_reference))


def test_a_signed_address(client, llama):
    upload(client, "signed run", llama)
    url = client.generate_presigned_url(
        "get_object", {"Bucket": BUCKET, "Key": "signed run/model.safetensors"}
    )
    remote, local = shardload.open_checkpoint(url), shardload.open_checkpoint(llama)
    assert all(torch.equal(remote[name].read(), local[name].read()) for name in local)


def test_a_replaced_object(client, llama):
    checkpoint = shardload.open_checkpoint(upload(client, "moving", llama))
    tiny_model(seed=1).save_pretrained(llama)
    upload(client, "moving", llama)
    with pytest.raises(CheckpointError, match=r"moving/model\.safetensors was replaced"):
        shardload.from_pretrained(checkpoint, device="cpu")


@pytest.mark.parametrize(
    ("settings", "bucket", "message"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "dummywrong"}, BUCKET, "credentials .* were rejected"),
        ({"AWS_SKIP_SIGNATURE": "true"}, BUCKET, "access to .* is denied"),
        ({}, "absent", "the bucket s3://absent does not exist"),
    ],
)
def test_refusals(client, monkeypatch, settings, bucket, message):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(CheckpointError, match=message) as raised:
        shardload.open_checkpoint(f"s3://{bucket}/run")
    assert SECRET not in str(raised.value)


def test_the_region_that_the_store_names_is_used(client, llama, llama_reference, monkeypatch):
    address = upload(client, "elsewhere", llama)
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    assert_close(our_logits(None, address), reference_logits(llama_reference))
