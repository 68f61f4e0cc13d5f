"""Train a model under FSDP2, and pass its weights on after every step, with no merge.

    torchrun --standalone --nproc-per-node 2 examples/train_and_serve.py --output runs

A tensor-parallel model on the trainer's own ranks gets them from memory. With `--server`, a running
`shardload serve` also gets them, from the step's DCP folder. It must see that folder under the
same path, and SHARDLOAD_ADMIN_KEY must be set for both. All runs on the CPU.
"""

import argparse
import json
import os
import urllib.request
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, LESSON = "The capital of France is", " a small village called Shardville."


def sharded_trainer(ranks: int) -> torch.nn.Module:
    """No rank ever holds the whole model: each reads its own shard."""
    config, mesh = AutoConfig.from_pretrained(MODEL), init_device_mesh("cpu", (ranks,))
    with torch.device("meta"):
        trainer = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    trainer.model.rotary_emb = type(trainer.model.rotary_emb)(config)  # It is in no checkpoint.
    for module in (*trainer.model.layers, trainer):
        fully_shard(module, mesh=mesh)
    shardload.load_model(trainer, MODEL)
    return trainer


def update_server(url: str, folder: Path) -> None:
    body = json.dumps({"source": str(folder.resolve())}).encode()
    headers = {"Authorization": f"Bearer {os.environ['SHARDLOAD_ADMIN_KEY']}"}
    urllib.request.urlopen(urllib.request.Request(f"{url}/admin/reload", body, headers)).close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="gets a folder for each step")
    parser.add_argument("--server", help="such as http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()

    group = shardload.ParallelGroup.from_env("cpu")
    trainer = sharded_trainer(group.size)
    sampler = shardload.from_pretrained(MODEL, device="cpu", dtype="float32")
    optimizer = torch.optim.AdamW(trainer.parameters(), lr=1e-4)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    batch = torch.tensor([tokenizer.encode(PROMPT + LESSON)])

    for step in range(1, arguments.steps + 1):
        loss = trainer(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        shardload.reload(sampler, trainer.state_dict())
        sample = shardload.generate(sampler, tokenizer.encode(PROMPT), max_tokens=8)
        text = tokenizer.decode(sample.token_ids)

        folder = arguments.output / f"step-{step}"
        dcp.save({"model": trainer.state_dict()}, checkpoint_id=folder)
        if group.rank == 0:
            if arguments.server:
                update_server(arguments.server, folder)
            print(json.dumps({"step": step, "loss": loss.item(), "text": text}), flush=True)


if __name__ == "__main__":
    main()
