"""Split a model over Ray actors. Each reads its own shard, so no weight passes through Ray.

    python examples/ray_actors.py HuggingFaceTB/SmolLM2-135M-Instruct --ranks 2 --prompt 'Paris is'

Ray joins the cluster that RAY_ADDRESS names, or else starts one. Every node must be able to read
the model. With `--then`, the actors go on to reload other weights, as after a step of training.
"""

import argparse
import json

import ray
import torch
import torch.distributed as dist
from transformers import AutoTokenizer

import shardload


@ray.remote
class Rank:
    def open_store(self) -> tuple[str, int]:
        """Rank 0 hosts the store where all meet, on a port that the system chooses."""
        host = ray.util.get_node_ip_address()
        self.hosted = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        return host, self.hosted.port

    def load(self, source: str, rank: int, size: int, address: tuple[str, int]) -> int:
        # Ray shows an actor only its own GPU, which the default device then is.
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=dist.TCPStore(*address), rank=rank, world_size=size)
        self.model = shardload.from_pretrained(source, group=dist.group.WORLD)
        return self.model.load_report.bytes_read

    def reload(self, source: str) -> int:
        return shardload.reload(self.model, source).bytes_read

    def generate(self, prompt: list[int]) -> list[int]:
        return shardload.generate(self.model, prompt, max_tokens=8).token_ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--gpus", action="store_true", help="give each actor one")
    parser.add_argument("--then", metavar="SOURCE", help="other weights for the same model")
    arguments = parser.parse_args()

    source, size = arguments.source, arguments.ranks
    tokenizer = AutoTokenizer.from_pretrained(source)
    ranks = [Rank.options(num_gpus=int(arguments.gpus)).remote() for _ in range(size)]
    address = ranks[0].open_store.remote()

    def answer_after(loads: list[ray.ObjectRef]) -> None:
        """All ranks make each call, so start it on all before waiting for any."""
        read = ray.get(loads)
        prompt = tokenizer.encode(arguments.prompt)
        tokens, *_ = ray.get([each.generate.remote(prompt) for each in ranks])
        print(json.dumps({"bytes_read": read, "text": tokenizer.decode(tokens)}), flush=True)

    answer_after([each.load.remote(source, n, size, address) for n, each in enumerate(ranks)])
    if arguments.then:
        answer_after([each.reload.remote(arguments.then) for each in ranks])


if __name__ == "__main__":
    main()
