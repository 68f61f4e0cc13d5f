"""From a request to its jobs: tokenizing, and every check that needs the model."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from shardload.loader.core.errors import CheckpointError, UsageError, quote, quote_some
from shardload.parallel.models.text import TextLimits
from shardload.serving.generation import checked_prompt
from shardload.serving.model_settings import ModelSettings
from shardload.serving.server.job import Completion, Update
from shardload.serving.server.protocol import ApiError, ChatRequest, CompletionRequest, TextRequest
from shardload.serving.text_stream import TextStream
from shardload.serving.tokenizer import Tokenizer, TooLong

MAX_PROMPT_LOGPROBS = 2_000_000
"""In one answer, which is built in memory."""

_COMPLETION_TOKENS = 16


@dataclass(frozen=True)
class Admission:
    """What jobs are made from. A reload replaces it as a whole."""

    tokenizer: Tokenizer
    limits: TextLimits
    model_settings: ModelSettings
    context: int
    scores_prompts: bool

    def jobs(
        self, request: TextRequest, emit: Callable[[int], Callable[[Update], object]]
    ) -> list[Completion]:
        """`n` for each prompt, in the order of the answer's choices. It may run on any thread."""
        try:
            prompts = self._encode(request)
            if request.echo and request.top_count is not None:
                self._require_scoring(sum(map(len, prompts)) * request.n * (request.top_count + 1))
            return [
                self._job(request, prompt, number, emit(place * request.n + number))
                for place, prompt in enumerate(prompts)
                for number in range(request.n)
            ]
        except TooLong as error:
            message = f"{error}, but the context holds {self.context}; shorten it"
            raise ApiError(400, "context_length_exceeded", message, request.prompt_field) from None
        except CheckpointError as error:
            raise ApiError(400, "invalid_value", str(error), request.prompt_field) from None

    def _encode(self, request: TextRequest) -> list[list[int]]:
        tokenizer, limits = self.tokenizer, replace(self.limits, max_length=None)
        if isinstance(request, CompletionRequest):
            encoded = (
                tokenizer.encode(prompt, self.context) if isinstance(prompt, str) else prompt
                for prompt in request.prompts
            )
            return [checked_prompt(prompt, limits) for prompt in encoded]
        if not tokenizer.has_chat_template:
            raise UsageError("the model has no chat template; use /v1/completions")
        variables = request.chat_template_kwargs
        if reserved := sorted(tokenizer.reserved_variables.intersection(variables)):
            message = f"only the template's own variables can be set; drop {quote_some(reserved)}"
            raise ApiError(400, "invalid_value", message, "chat_template_kwargs")
        messages = [message.for_template() for message in request.messages]
        return [checked_prompt(tokenizer.encode_chat(messages, self.context, variables), limits)]

    def _require_scoring(self, count: int) -> None:
        if not self.scores_prompts:
            message = "this model does not predict its prompt; leave out echo or logprobs"
            raise ApiError(400, "unsupported_parameter", message, "echo")
        if count > MAX_PROMPT_LOGPROBS:
            message = (
                f"the prompts would have {count:,} logprobs, and an answer holds at most "
                f"{MAX_PROMPT_LOGPROBS:,}; send fewer prompts at once, or lower logprobs"
            )
            raise ApiError(400, "invalid_value", message, "logprobs")

    def _job(
        self, request: TextRequest, prompt: list[int], number: int, emit: Callable[[Update], object]
    ) -> Completion:
        max_tokens = self._max_tokens(request, prompt)
        seed = None if request.seed is None else request.seed + number
        continues = isinstance(request, CompletionRequest) and self.limits.decoder_start is None
        stops = request.stops or self.model_settings.stop_strings
        return Completion(
            prompt,
            max_tokens,
            self.model_settings.sampler(request.choices, seed, prompt, max_tokens, samples=True),
            TextStream(self.tokenizer.decode, stops, prompt if continues else ()),
            self.limits.stop_tokens | self.tokenizer.stop_tokens,
            emit,
            request.top_count,
            [] if request.echo and request.top_count is not None else None,
        )

    def _max_tokens(self, request: TextRequest, prompt: list[int]) -> int:
        room, chat = self.context - len(prompt), isinstance(request, ChatRequest)
        asked: int | None = getattr(request, "max_completion_tokens", None) or request.max_tokens
        if asked is None:
            own = min(self.model_settings.max_tokens(prompt, 0), room)
            asked = own if own > 0 else max(room, 1) if chat else _COMPLETION_TOKENS
        if asked > room:
            message = (
                f"the prompt has {len(prompt)} tokens, and {quote(asked)} more were asked "
                f"for, but the context holds {self.context}; shorten the prompt or lower max_tokens"
            )
            raise ApiError(400, "context_length_exceeded", message, request.prompt_field)
        return asked
