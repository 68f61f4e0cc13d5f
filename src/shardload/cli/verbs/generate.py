"""shardload generate"""

import re
from dataclasses import asdict
from typing import Annotated

import typer

from shardload.cli import flags, output
from shardload.cli.loading import load_with_progress, open_adapters_on_all_ranks, open_on_all_ranks
from shardload.cli.ranks import start_ranks
from shardload.loader.core.errors import UsageError, quote
from shardload.loader.core.interpreter import kept_for_good
from shardload.loader.formats.components import Pipeline
from shardload.loader.formats.families import COSYVOICE_TYPE


def command(
    context: typer.Context,
    source: flags.Source,
    prompt: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", help="Text. It goes through the chat template, if there is one."
        ),
    ] = None,
    token_ids: Annotated[
        str | None,
        typer.Option(metavar="IDS", help="A prompt such as 1,2,3, which needs no tokenizer."),
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not use the chat template.")] = False,
    max_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, help="The most tokens to generate.")
    ] = 64,
    temperature: Annotated[float, typer.Option(metavar="T", min=0, help="0 is greedy.")] = 0.0,
    top_p: Annotated[
        float, typer.Option(metavar="P", min=0, max=1, help="Nucleus sampling.")
    ] = 1.0,
    top_k: Annotated[
        int | None, typer.Option(metavar="K", min=0, help="Sample from the K likeliest tokens.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(metavar="R", help="Above 1, it discourages repeats.")
    ] = None,
    generation_config: flags.GenerationConfig = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Makes sampling repeatable.")
    ] = None,
    *,
    loading: flags.Loading,
    opening: flags.Opening,
    as_json: flags.Json = False,
) -> None:
    """Load a model and answer one prompt."""
    if (prompt is None) == (token_ids is None):
        raise UsageError("give either --prompt or --token-ids")
    ids = [] if token_ids is None else _parse_token_ids(token_ids)
    # Only what was typed wins over the model's own settings.
    typed = {
        name: context.params[name]
        for name in ("max_tokens", "temperature", "top_p", "top_k", "repetition_penalty")
        if (origin := context.get_parameter_source(name)) and origin.name != "DEFAULT"
    }
    start_ranks(loading.tp, source, not loading.adapter, **opening.options)
    checkpoint = open_on_all_ranks(source, opening, loading)
    from shardload.loader.adapters.source import tokenizer_folder
    from shardload.serving.generation import generate
    from shardload.serving.tokenizer import Tokenizer

    tokenizer = None
    if isinstance(checkpoint, Pipeline):
        raise UsageError(f"{source} is a pipeline, not a language model; use from_pretrained")
    adapters = open_adapters_on_all_ranks(loading)
    if prompt is not None:
        if (checkpoint.config or {}).get("model_type") == COSYVOICE_TYPE:
            raise UsageError(
                f"{source} is a speech model, whose ids are not its tokenizer's; "
                "give token ids of its merged embedding with --token-ids"
            )
        tokenizer = Tokenizer(tokenizer_folder(checkpoint, adapters))
        chat = tokenizer.has_chat_template and not raw
        message = {"role": "user", "content": prompt}
        ids = tokenizer.encode_chat([message]) if chat else tokenizer.encode(prompt)
    with kept_for_good():  # Building the model may import transformers.
        model = load_with_progress(checkpoint, loading, adapters)
    result = generate(model, ids, seed=seed, generation_config=generation_config, **typed)
    if not output.is_first_rank():
        return
    report = model.load_report
    backends = "; ".join(f"{job}: {name}" for job, name in report.backends.items())
    output.log(
        f"Loaded {output.size_text(report.bytes_held)} on rank 0 of {report.ranks} "
        f"in {report.total_seconds:.2f} s ({report.device}; {backends})"
    )
    text = tokenizer.decode(result.token_ids) if tokenizer else None
    if as_json:
        output.say_json({**asdict(result), "text": text})
    else:
        output.say(",".join(map(str, result.token_ids)) if text is None else text)


def _parse_token_ids(text: str) -> list[int]:
    words = re.findall(r"[^\s,]+", text.strip().removeprefix("[").removesuffix("]"))
    if not words or not all(re.fullmatch(r"[0-9]{1,18}", word) for word in words):
        raise UsageError(f"--token-ids is {quote(text)}; give whole numbers, such as 1,2,3")
    return [int(word) for word in words]
