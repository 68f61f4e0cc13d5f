"""The requests that the server takes, and its errors, in OpenAI's shapes."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from shardload.loader.core.config import JsonObject, parse_object
from shardload.loader.core.errors import CheckpointError, quote
from shardload.serving.sampling import Choices


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


# Clients send these at the values that turn them off. Any other value would be ignored.
_TURNED_OFF: dict[str, list[object]] = {
    **{name: [0] for name in ("presence_penalty", "frequency_penalty", "top_logprobs", "min_p")},
    **{name: [False] for name in ("echo", "logprobs", "store", "include_obfuscation")},
    **{name: [[]] for name in ("tools", "functions", "tool_calls", "annotations")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},  # There are no tools.
    "best_of": [1],
    "suffix": [""],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "verbosity": ["medium"],
}
# For a provider's records, its bill or its speed. No value changes the answer.
_HARMLESS = (
    *("user", "safety_identifier", "metadata", "service_tier", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if not _asks_for_nothing(key, value)}

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate(_read_object(body))
        except ValidationError as error:
            # Of the alternatives of a union, the one that got furthest says most.
            worst = max(error.errors(), key=lambda problem: len(problem["loc"]))
        if not worst["loc"] or (worst["type"] == "string_unicode" and len(worst["loc"]) > 1):
            message = f"the request has {quote(worst['input'])}, which is not valid Unicode text"
            raise ApiError(400, "invalid_json", message)
        param = str(worst["loc"][0])
        if worst["type"] == "extra_forbidden":
            message = f"{quote(worst['loc'][-1])} is not supported by this server; leave it out"
            raise ApiError(400, "unsupported_parameter", message, param)
        given = "" if worst["type"] == "missing" else f", got {quote(worst['input'])}"
        raise ApiError(400, "invalid_value", f"{quote(param)}: {worst['msg']}{given}", param)


def _asks_for_nothing(key: str, value: object) -> bool:
    # `logprobs: 0` asks for the chosen token's, though Python finds it equal to False.
    return (
        value is None
        or key in _HARMLESS
        or any(
            value == off and isinstance(value, bool) == isinstance(off, bool)
            for off in _TURNED_OFF.get(key, ())
        )
    )


def _read_object(body: bytes) -> JsonObject:
    try:
        return parse_object(body.decode("utf-8-sig"), "the request")
    except UnicodeDecodeError:
        raise ApiError(400, "invalid_json", "the request is not UTF-8") from None
    except CheckpointError as error:
        raise ApiError(400, "invalid_json", str(error)) from None


Stop = Annotated[str, Field(min_length=1, max_length=1000)]
# JSON has one kind of number, and some clients write 16 as 16.0.
Whole = Annotated[int, BeforeValidator(lambda n: int(n) if type(n) is float and n % 1 == 0 else n)]
Count = Annotated[Whole, Field(ge=1)]
TopCount = Annotated[Whole, Field(ge=0, le=20)]


class StreamOptions(_Object):
    include_usage: bool = False


class GenerationRequest(_Object):
    model: str | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[Whole, Field(ge=-1)] | None = None
    """0 turns it off, and so does -1, as in vLLM."""
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    seed: Whole | None = None
    n: Count = 1
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def choices(self) -> Choices:
        top_k = None if self.top_k is None else max(self.top_k, 0)
        return Choices(self.temperature, self.top_p, top_k, self.repetition_penalty)

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class CompletionRequest(GenerationRequest):
    prompt: (
        str
        | Annotated[list[int], Field(fail_fast=True)]
        | Annotated[list[str | list[int]], Field(fail_fast=True)]
    )
    max_tokens: Annotated[Whole, Field(ge=0)] | None = None
    logprobs: TopCount | None = None
    echo: bool = False

    prompt_field: ClassVar[str] = "prompt"

    @model_validator(mode="after")
    def _asks_for_something(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ApiError(400, "invalid_value", "max_tokens may be 0 only with echo", "max_tokens")
        return self

    @property
    def top_count(self) -> int | None:
        """How many alternatives to show for each token. None asks for no logprobs."""
        return self.logprobs

    @property
    def prompts(self) -> list[Any]:
        """Each is text or token ids."""
        prompt = self.prompt
        if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int):
            return [prompt]
        return list(prompt)


class TextPart(_Object):
    type: Literal["text"]
    text: str


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        content = self.content
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "\n".join(p.text for p in content),
            **({"name": self.name} if self.name else {}),
        }


class ChatRequest(GenerationRequest):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    chat_template_kwargs: dict[str, Any] = {}

    prompt_field: ClassVar[str] = "messages"
    echo: ClassVar[bool] = False

    @model_validator(mode="after")
    def _alternatives_need_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            message = "top_logprobs needs logprobs to be true"
            raise ApiError(400, "invalid_value", message, "top_logprobs")
        return self

    @property
    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


TextRequest = ChatRequest | CompletionRequest


class ReloadRequest(_Object):
    source: str | None = None
    adapters: list[str] | None = None
    revision: Annotated[str, Field(min_length=1)] | None = None
    timeout: Annotated[float, Field(gt=0)] | None = None
    drain_seconds: Annotated[float, Field(ge=0)] | None = None
    interrupt: bool = False
    wait: bool = True
