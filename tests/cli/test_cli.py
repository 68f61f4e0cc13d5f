"""The verbs generate, load, plan and inspect, and the three ways to start them."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardload.cli import output
from support import DEMO_MODEL, TOKENS, cli, cli_process, edit_json

IDS = ",".join(map(str, TOKENS))


def greedy(reference, tokens, count):
    output = reference.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)
    return output[0, len(tokens) :].tolist()


def test_generate_starts_its_own_ranks(llama, llama_reference):
    arguments = "--token-ids", IDS, "--max-tokens", 4, "--device", "cpu", "--json"
    done = cli_process("generate", llama, "--tp", 2, *arguments)
    result = json.loads(done.stdout)
    assert result["token_ids"] == greedy(llama_reference, TOKENS, 4)
    assert len(result["logprobs"]) == 4 and result["text"] is None
    assert "rank 0 of 2" in done.stderr


@pytest.mark.hub
def test_the_demo_under_torchrun_equals_transformers():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    question = "What is the capital of France?"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "shardload"]
    flags = ["--prompt", question, "--device=cpu", "--dtype=float32", "--json"]
    result = json.loads(subprocess.check_output([*torchrun, "generate", DEMO_MODEL, *flags]))
    chat = [{"role": "user", "content": question}]
    tokenizer = AutoTokenizer.from_pretrained(DEMO_MODEL)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    reference = AutoModelForCausalLM.from_pretrained(DEMO_MODEL, dtype=torch.float32)
    assert result["token_ids"] == greedy(reference, prompt, 64)
    assert "Paris" in result["text"] and result["finish_reason"] == "stop"


def test_load_reports_and_traces_every_rank_and_plan_foretells_it(llama, tmp_path):
    trace = tmp_path / "trace.json"
    done = cli_process("load", llama, "--tp", 2, "--device=cpu", "--trace", trace, "--json")
    loaded = json.loads(done.stdout)["ranks"]
    planned = json.loads(cli("plan", llama, "--tp", 2, "--json").stdout)
    assert planned["ranks"] == [{key: r[key] for key in planned["ranks"][0]} for r in loaded]
    assert planned["tp_sizes"] == list(range(1, 10))
    spans = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    for pid in (1, 2):
        own = {event["name"].split()[0]: event for event in spans if event["pid"] == pid}
        move, read = own["move"], own["read"]
        assert move["ts"] <= read["ts"] <= read["ts"] + read["dur"] <= move["ts"] + move["dur"]


def test_bad_input_gives_one_message_from_all_ranks(llama):
    edit_json(llama / "config.json", num_key_value_heads=9)
    done = cli_process("load", llama, "--tp", 3, "--device=cpu")
    assert done.returncode == 1 and done.stdout == ""
    assert done.stderr.count("error:") == 1 and "Traceback" not in done.stderr
    assert "k_proj.weight' has the shape [24, 27]" in done.stderr


def test_plan_lists_missing_and_extra_tensors_and_what_is_undecided(llama):
    tensors = {k: v.clone() for k, v in load_file(llama / "model.safetensors").items()}
    tensors["stray"] = tensors.pop("model.norm.weight")
    save_file(tensors, llama / "model.safetensors")
    edit_json(llama / "config.json", tie_word_embeddings=True)
    done = cli("plan", llama, "--json")
    result = json.loads(done.stdout)
    assert (result["missing"], result["unexpected"]) == (["model.norm.weight"], ["stray"])
    assert "lm_head.weight" in result["undecided"][0]
    assert done.returncode == 1 and "stray" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either --prompt or --token-ids"),
        (["--token-ids", "1,x"], "whole numbers"),
        (["--token-ids", "99"], "vocabulary"),
        (["--token-ids", "1", "--dtype", "int8"], "int8"),
        (["--token-ids", "1", "--device", "tpu"], "tpu"),
        (["--prompt", "Hello"], "no tokenizer files"),
    ],
)
def test_wrong_arguments_name_their_cause(llama, arguments, message):
    done = cli("generate", llama, *arguments)
    assert done.returncode == 1 and message in done.stderr


def test_names_from_a_checkpoint_stay_text(tmp_path):
    save_file({"[bold]a\x1b[2J\n": torch.ones(2, 3)}, tmp_path / "model.safetensors")
    assert "[bold]a\\x1b[2J\\n" in cli("inspect", tmp_path, "--all").stdout


def test_generated_text_keeps_its_spaces_and_joiners_but_not_its_controls(capsys):
    ordinary = "Oui\xa0!\u3000\u0645\u200c\u062e \U0001f469\u200d\U0001f4bb\tend\n"
    output.say(ordinary + "\x1b[2J\r\x9b\u202e")
    assert capsys.readouterr().out == ordinary + r"\x1b[2J\r\x9b\u202e" + "\n"


def test_a_trace_with_no_folder_is_refused_before_the_load(tmp_path):
    done = cli("load", tmp_path, "--trace", tmp_path / "absent" / "trace.json")
    assert done.returncode == 1 and "its folder does not exist" in done.stderr


def test_a_world_size_without_torchrun_is_explained(llama, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    done = cli("load", llama, "--device=cpu")
    assert done.returncode == 1 and "torchrun" in done.stderr


def test_help_and_inspect_do_not_import_torch(llama):
    for arguments in (["--help"], ["inspect", llama]):
        done = cli_process(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
        assert done.returncode == 0 and "typer" in imported and "torch" not in imported
    assert "model.layers.#.mlp.down_proj.weight" in done.stdout


def test_a_terminal_gets_a_progress_bar(llama):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "shardload", "load", llama, "--json"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment) as job:
        os.close(terminal)
        drawn = b""
        with suppress(OSError):  # Linux ends a terminal's output with an error.
            while chunk := os.read(screen, 4096):
                drawn += chunk
        os.close(screen)
        assert json.loads(job.stdout.read())["ranks"][0]["bytes_read"] > 0
    assert b"Loading" in drawn
