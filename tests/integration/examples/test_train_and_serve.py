"""The example as its guide runs it, against transformers with what torch reads from each folder."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from examples.train_and_serve import MODEL, PROMPT
from transformers import AutoModelForCausalLM, AutoTokenizer

from server_support import ADMIN_KEY, Server, kill_tree, launch
from stepped_models import reference_tokens

EXAMPLE = Path(__file__).parents[3] / "examples/train_and_serve.py"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
SERVE = ["-m", "shardload", "serve", MODEL, "--device", "cpu", "--dtype", "float32"]


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_sampler_and_the_server_follow_the_trainer(tmp_path):
    keys, log = {"SHARDLOAD_ADMIN_KEY": ADMIN_KEY}, tmp_path / "trainer.log"
    with Server([*SERVE, "--port", 0, "--json"], tmp_path / "server.log", **keys) as server:
        untrained = server.text(PROMPT, 8)
        options = ["--output", tmp_path, "--server", server.url]
        trainer = launch([*TORCHRUN, "--nproc-per-node", 2, EXAMPLE, *options], log, **keys)
        try:
            printed, _ = trainer.communicate(timeout=900)
        finally:
            kill_tree(trainer)
        assert trainer.returncode == 0, log.read_text()
        served, reloads = (
            server.text(PROMPT, 8),
            server.metric("reloads_total", outcome="committed"),
        )

    steps = [json.loads(line) for line in printed.splitlines()]
    assert reloads == len(steps) == 3 and steps[-1]["loss"] < steps[0]["loss"]
    assert served == steps[-1]["text"] != untrained
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for step in steps:
        dcp.load({"model": reference.state_dict()}, checkpoint_id=tmp_path / f"step-{step['step']}")
        tokens = reference_tokens(reference, tokenizer.encode(PROMPT), 8)
        assert step["text"] == tokenizer.decode(tokens)
