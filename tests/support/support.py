"""Tiny checkpoints from transformers, and ways to run the command line."""

import contextlib
import io
import json
import subprocess
import sys
from unittest import mock

import torch

import shardload
from shardload import open_checkpoint
from shardload.loader.core.checkpoint import derived
from shardload.loader.core.values import Joined

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = [1, 5, 17, 3, 32, 9, 0, 21, 11, 2, 30, 7]

REPORT_KEYS = "source rank ranks device bytes_read bytes_held seconds backends notes"

# Nothing here divides evenly by 2, 3 or 4 ranks.
TINY = {
    "vocab_size": 37,
    "hidden_size": 24,
    "intermediate_size": 41,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


def randomise(model, seed=0):
    """Give every parameter distinct values: zero biases and unit norms would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            centre = 1.0 if "norm" in name and name.endswith("weight") else 0.0
            parameter.copy_(centre + 0.2 * torch.randn(parameter.shape, generator=generator))
    return model.eval()


def tiny_model(model_type="llama", seed=0, **settings):
    """A random transformers model in float32."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {**TINY, **settings}
    if model_type == "llama":  # Its config insists that the heads divide the hidden size.
        settings["hidden_size"] += -settings["hidden_size"] % settings["num_attention_heads"]
    config = AutoConfig.for_model(model_type, **settings)
    return randomise(AutoModelForCausalLM.from_config(config, dtype=torch.float32), seed)


def reference_logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def our_logits(group, source, tokens=TOKENS, **options):
    """For `ranks.run`, or for a direct call with `group=None`."""
    model = shardload.from_pretrained(source, group=group, **{"device": "cpu", **options})
    return model(torch.tensor(tokens))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def assert_has_keys(value, paths):
    """A path such as `a.b` leads through every item of a list, and `*` through every value."""
    for path in paths.split():
        found = [value]
        for key in path.split("."):
            items = [i for each in found for i in (each if isinstance(each, list) else [each])]
            assert items and all(key == "*" or key in item for item in items), path
            found = [v for item in items for v in (item.values() if key == "*" else [item[key]])]


def below(path, keys):
    return " ".join(f"{path}.{key}" for key in keys.split())


def free_memory(available, swap=0):
    """A `with` block in which the machine has so many bytes left."""
    return mock.patch.multiple(
        "psutil",
        virtual_memory=lambda: mock.Mock(available=available),
        swap_memory=lambda: mock.Mock(free=swap),
    )


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def cli(*arguments, terminal=False):
    """Run the command line in this process, which saves importing torch. One rank only."""
    from shardload.cli import main

    argv = ["shardload", *map(str, arguments)]
    stdout, stderr, code = io.StringIO(), io.StringIO(), 0
    stdout.isatty = lambda: terminal
    with (
        mock.patch.object(sys, "argv", argv),
        mock.patch("warnings.showwarning"),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as stop:
            code = stop.code or 0
    return subprocess.CompletedProcess(argv, code, stdout.getvalue(), stderr.getvalue())


def cli_process(*arguments, **options):
    """Run the command line as users do."""
    command = [sys.executable, "-m", "shardload", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def unmapped(path):
    """The file's tensors, each joined from two halves, so that none can be mapped from it."""
    checkpoint, joined = open_checkpoint(path), {}
    for name, value in checkpoint.items():
        halves = (value.narrow(0, at, value.shape[0] // 2) for at in (0, value.shape[0] // 2))
        joined[name] = Joined(tuple(halves), 0, value.shape, value.element)
    return derived(checkpoint, joined)
