"""Servers under torchrun's own command, and alone."""

import shutil
import signal
import socket

import openai
import pytest

from adapter_support import train
from server_support import (
    ADMIN_KEY,
    CONTEXT,
    Server,
    TextModel,
    has_ended,
    kill_tree,
    launch,
    ranks_of,
)
from support import DEMO_MODEL

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai, on its completions route.

SERVE = ("-m", "shardload", "serve", "--port", 0, "--json", "--device", "cpu")


def test_two_agents_serve_reload_and_end_when_a_rank_is_killed(tmp_path, monkeypatch):
    machines = [tmp_path / "a", tmp_path / "b"]
    first, second = (TextModel(machines[0] / f"v{seed}", seed) for seed in (0, 1))
    (first.folder / "tokenizer.json").unlink()
    shutil.copytree(*machines)
    TextModel(machines[0] / "only-here", seed=2)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def agent(node):
        monkeypatch.chdir(machines[node])
        nodes = ("--nnodes", 2, "--node-rank", node, "--nproc-per-node", 1)
        master = ("--master-addr", "127.0.0.1", "--master-port", port)
        options = ("--tokenizer", "v1", "--cache-tokens", CONTEXT)
        return ["-m", "torch.distributed.run", *nodes, *master, *SERVE, "v0", *options]

    other = launch(agent(1), tmp_path / "other.log")
    try:
        with Server(agent(0), tmp_path / "server.log", SHARDLOAD_ADMIN_KEY=ADMIN_KEY) as server:
            assert server.text("Hello", 12) == first.greedy("Hello", 12)
            status, answer = server.reload(source="./only-here")
            assert (status, answer["error"]["message"][:7]) == (422, "rank 1:")
            assert server.text("Hello", 12) == first.greedy("Hello", 12)
            assert server.reload(source="./v1")[0] == 200
            assert server.text("Hello", 12) == second.greedy("Hello", 12)

            ranks = ranks_of(server.process, other)
            stream = server.endless()
            next(stream)
            ranks[1].kill()
            with pytest.raises(openai.APIError, match="lost a rank"):
                list(stream)
            assert server.process.wait(120) != 0
            assert other.wait(120) != 0
            assert all(map(has_ended, ranks))
    finally:
        kill_tree(other)


@pytest.mark.hub
def test_the_demo_model_chats_and_a_drain_has_a_deadline(tmp_path):
    arguments = [*SERVE, DEMO_MODEL, "--dtype", "float32", "--name", "demo", "--drain-seconds", 0]
    with Server(arguments, tmp_path / "server.log", SHARDLOAD_ADMIN_KEY="") as server:

        def ask(question, **options):
            messages = [{"role": "user", "content": question}]
            return server.client.chat.completions.create(
                model="demo", messages=messages, temperature=0, **options
            )

        answer = ask("What is the capital of France?").choices[0]
        assert "Paris" in answer.message.content
        assert answer.finish_reason == "stop"
        pieces = [c.choices[0].text for c in server.complete("🦜🦜🦜🦜🦜🦜", 6, stream=True)]
        assert "".join(pieces).startswith("🦜")
        assert server.reload()[0] == 404

        stream = server.complete("1, 2, 3, 4,", 8000, stream=True)
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="stopped before this request had finished"):
            list(stream)
        assert server.process.wait(120) == 0


def test_an_adapter_is_opened_once_for_the_start_and_once_for_a_reload(hub, tmp_path):
    base = TextModel(tmp_path / "base", seed=0)
    train(base.model, tmp_path / "lora")
    hub.push("someone/lora", tmp_path / "lora")
    arguments = ["-m", "shardload", "serve", base.folder, "--adapter=someone/lora"]
    arguments += ["--device=cpu", "--port=0", "--json"]
    with Server(arguments, tmp_path / "server.log", SHARDLOAD_ADMIN_KEY=ADMIN_KEY) as server:
        assert hub.requests.count("/api/models/someone/lora") == 1
        assert server.reload()[0] == 200
        assert hub.requests.count("/api/models/someone/lora") == 2
