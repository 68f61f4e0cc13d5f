"""The verbs generate, load, plan and inspect, and the three ways to start them."""

import itertools
import json
import os
import pkgutil
import pty
import re
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from adapter_support import train
from server_support import TextModel
from shardload.cli import flags, output, verbs
from support import (
    DEMO_MODEL,
    REPORT_KEYS,
    TOKENS,
    assert_has_keys,
    below,
    cli,
    cli_process,
    edit_json,
)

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


NOTES = below("notes", "kind name reason")
JSON_KEYS = {
    "convert": f"output files {NOTES}",
    "doctor": "versions devices device backends.transfer backends.attention "
    + below("self_test", "passed tensors wrong"),
    "generate": "token_ids logprobs text finish_reason",
    "inspect": f"source model_type quantization parameters bytes metadata {NOTES} "
    "files.path files.bytes tensors.*.dtype tensors.*.shape",
    "load": f"source ranks.seconds.start {below('ranks', f'{REPORT_KEYS} {NOTES}')}",
    "merge": f"output files untouched {NOTES} "
    + below("changes", "name shape changed largest relative"),
    "plan": "source dtype tp tp_sizes smallest_fitting_tp missing unexpected problems undecided "
    f"{NOTES} {below('ranks', 'rank bytes_read bytes_held')}",
    "verify": "ok source tensors_scanned problems warnings unchecked "
    + below("files", "path bytes digests matches"),
}


@pytest.mark.parametrize("verb", JSON_KEYS)
def test_verbs_have_the_json_keys_that_scripts_read(verb, llama, llama_reference, tmp_path):
    (llama / "pytorch_model.bin").touch()  # It is ignored, so there is a note.
    if verb == "merge":
        train(llama_reference, tmp_path / "lora")
    arguments = {
        "convert": [llama, "--output", tmp_path / "out"],
        "doctor": ["--device=cpu"],
        "generate": [llama, "--device=cpu", "--token-ids=1,2", "--max-tokens=1"],
        "load": [llama, "--device=cpu"],
        "merge": [llama, "--adapter", tmp_path / "lora", "--output", tmp_path / "out"],
    }
    done = cli(verb, *arguments.get(verb, [llama]), "--json")
    assert done.returncode == 0, done.stderr
    assert_has_keys(json.loads(done.stdout), JSON_KEYS[verb])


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


def test_help_inspect_and_a_cast_do_not_import_torch(llama, tmp_path):
    cast = ["convert", llama, "--dtype", "float16", "--output", tmp_path / "cast"]
    for arguments in (["--help"], cast, ["inspect", llama]):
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


def on_a_narrow_terminal(*arguments):
    with mock.patch.dict(os.environ, COLUMNS="80"):
        lines = cli(*arguments, terminal=True).stdout.splitlines()
    assert lines and max(map(len, lines)) <= 80
    return lines


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert cli("--version").stdout == f"shardload {project['version']}\n"


@pytest.mark.parametrize("verb", [verb.name for verb in pkgutil.iter_modules(verbs.__path__)])
def test_help_names_values_and_shows_switches_bare(verb):
    text = "\n".join(on_a_narrow_terminal(verb, "-h")).partition("Options:")[2]
    assert re.search(r"--json +Print one", text) and not re.search(r"<[a-z]", text)


def test_load_shows_every_phase_and_ends_with_its_time_and_rate(llama, llama_reference):
    ticks = mock.Mock(perf_counter=itertools.count().__next__)  # Each phase takes whole seconds.
    with mock.patch("shardload.loader.core.report.time", ticks):
        seconds = json.loads(cli("load", llama, "--json").stdout)["ranks"][0]["seconds"]
        lines = on_a_narrow_terminal("load", llama)
    assert all([name, f"{time:.3f}"] in map(str.split, lines) for name, time in seconds.items())
    size, total = 4 * llama_reference.num_parameters() / 1e3, sum(seconds.values()) - 1
    assert lines[-1] == (
        f"Loaded {size:.2f} kB on 1 rank in {total:.2f} s ({size / total:.2f} kB/s), "
        "after 1.00 s to start"
    )


@pytest.mark.parametrize(
    ("arguments", "verdict"),
    [
        ([], "it will load on 1 rank, with 76.57 kB of weights"),
        (["--tp=3"], "it will load on 3 ranks, with at most 26.24 kB of weights on each"),
        (["--tp=3", "--rank=0"], "rank 0 of 3 will load, with 26.24 kB of weights"),
        (["--gpu-memory=30kB"], "76.57 kB of weights on a rank do not fit in 30.00 kB; use --tp 3"),
        (["--gpu-memory=1kB"], "do not fit in 1.00 kB; no TP size helps"),
        (["--ignore=model.norm"], "it will not load, because of 1 problem"),
    ],
)
def test_plan_ends_with_a_verdict(llama_original, arguments, verdict):
    last = on_a_narrow_terminal("plan", llama_original, *arguments)[-1]
    assert last.startswith("verdict: ") and last.endswith(verdict)


def test_merge_has_one_line_for_all_layers(llama, llama_reference, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adapted = train(llama_reference, "lora", target_modules=["v_proj"])
    layers = [layer.self_attn.v_proj for layer in adapted.base_model.model.model.layers]
    deltas = [layer.get_delta_weight("default") for layer in layers]
    relative = max(d.norm() / layer.weight.norm() for d, layer in zip(deltas, layers, strict=True))
    lines = on_a_narrow_terminal("merge", llama, "--adapter=lora", "--output=out")
    assert [line.split() for line in lines if "v_proj" in line] == [
        [
            *("model.layers.#.self_attn.v_proj.weight", "2", "100%"),
            *(f"{max(delta.abs().max() for delta in deltas):.3g}", f"{relative:.3g}"),
        ]
    ]


def test_a_long_name_stays_whole_on_a_narrow_terminal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file({"n" * 70: torch.ones(2, 3)}, "model.safetensors")
    lines = on_a_narrow_terminal("inspect", ".")
    assert lines[-2] == "n" * 70 and lines[-1].split()[0] == "float32"


@pytest.mark.parametrize(
    ("text", "size"),
    [("7", 70), ("7b", 7), ("0.1GB", 10**8), (" 2\tKiB ", 2048), ("3m", 3 * 10**6), ("1ti", 2**40)],
)
def test_sizes(text, size):
    assert flags.parse_size(text, "--flag", bare_unit=10) == size


def test_generate_opens_an_adapter_once(hub, tmp_path):
    base = TextModel(tmp_path / "base", seed=0)
    adapted = train(base.model, tmp_path / "lora").merge_and_unload()
    hub.push("someone/lora", tmp_path / "lora")
    arguments = "--adapter=someone/lora", "--prompt=Hi", "--raw", "--max-tokens=3", "--json"
    result = json.loads(cli("generate", base.folder, *arguments).stdout)
    assert result["token_ids"] == greedy(adapted, base.tokenizer.encode("Hi"), 3)
    assert hub.requests.count("/api/models/someone/lora") == 1
