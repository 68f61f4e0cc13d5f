"""Sharding a model of transformers or diffusers, by swapping some of its layers for ours.

The model's own code still runs the forward pass. An architecture needs only a `Table`.
"""

import contextlib
import fnmatch
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardload.loader.core.errors import CheckpointError, NameFinder, quote
from shardload.loader.core.patterns import as_patterns
from shardload.loader.core.report import Note, warn_of
from shardload.loader.core.settings import Settings
from shardload.loader.planning.model import add_build_notes
from shardload.parallel.embedding import ParallelLMHead, VocabParallelEmbedding
from shardload.parallel.group import ParallelGroup
from shardload.parallel.layer import Placement
from shardload.parallel.linear import ColumnParallelLinear, RowParallelLinear

Model = TypeVar("Model", bound=nn.Module)

Rule = Callable[[Any, Placement], nn.Module]
"""Gets a module, and returns what takes its place."""

Table = Mapping[str, Rule]
"""Globs over whole module names. The first that matches decides; other modules stay whole."""

MAX_LAYERS = 1024
_DEPTHS = ("num_hidden_layers", "num_layers", "num_decoder_layers")
_MAX_POSITIONS = 2**26  # Computed buffers take real memory before any shape is checked.


def column(rows: range | None = None) -> Rule:
    """A linear layer of which the rank computes `rows`, by default an even share."""
    return lambda old, placement: ColumnParallelLinear(*_sizes(old), rows=rows, **placement)


def row(*columns: range) -> Rule:
    """A linear layer whose input is split: a range for each part of it, or an even share."""
    return lambda old, placement: RowParallelLinear(
        *_sizes(old), columns=columns or None, **placement
    )


def lm_head() -> Rule:
    def swap(old: nn.Linear, placement: Placement) -> nn.Module:
        width, vocabulary, bias = _sizes(old)
        return ParallelLMHead(vocabulary, width, bias, **placement)

    return swap


def embedding() -> Rule:
    def swap(old: nn.Embedding, placement: Placement) -> nn.Module:
        _require_plain(old, nn.Embedding)
        return VocabParallelEmbedding(old.num_embeddings, old.embedding_dim, **placement)

    return swap


def _sizes(linear: nn.Linear) -> tuple[int, int, bool]:
    _require_plain(linear, nn.Linear)
    return linear.in_features, linear.out_features, linear.bias is not None


def _require_plain(module: nn.Module, kind: type[nn.Module]) -> None:
    """A subclass may scale or offset its result, which a swap would silently drop."""
    if type(module).forward is not kind.forward:
        raise TypeError(f"{type(module).__name__} is not a plain {kind.__name__}; write a rule")


def attributes(**values: object) -> Rule:
    """Keep a module, and tell it its local sizes, such as the number of heads."""

    def update(module: nn.Module, placement: Placement) -> nn.Module:
        vars(module).update(values)
        return module

    return update


def swap_layers(
    model: Model, table: Table, group: ParallelGroup, *, optional: Collection[str] = ()
) -> Model:
    """Apply `table` to a model from `build_on_meta`, in place. Dtypes and ties are kept.

    A glob that takes no module gets a warning, unless it is listed in `optional`.
    """
    globs = {glob: re.compile(fnmatch.translate(glob)) for glob in table}
    modules = dict(model.named_modules(remove_duplicate=False))
    idle = dict.fromkeys(glob for glob in table if glob not in as_patterns(optional))
    successors: dict[nn.Module, nn.Module] = {}
    tied: dict[torch.Tensor, nn.Parameter] = {}
    for name, old in modules.items():
        glob = next((glob for glob, compiled in globs.items() if compiled.match(name)), None)
        if glob is None:
            continue
        rule = table[glob]
        idle.pop(glob, None)
        if old not in successors:
            dtype = next((parameter.dtype for parameter in old.parameters()), None)
            new = successors[old] = rule(old, {"group": group, "dtype": dtype, "device": "meta"})
            for attribute, parameter in list(new.named_parameters(recurse=False)):
                if (previous := getattr(old, attribute, None)) is not None:
                    setattr(new, attribute, tied.setdefault(previous, parameter))
        if successors[old] is not old:
            model.set_submodule(name, successors[old])
    notes = [Note("warning", glob, _why_idle(glob, modules)) for glob in idle]
    warn_of(notes)
    add_build_notes(model, notes)
    return model.eval()


def _why_idle(glob: str, names: Collection[str]) -> str:
    if fnmatch.filter(names, glob):
        return "earlier patterns of the swap table take all that it matches; move it up"
    # A glob states the end of a name, so that is what it is compared with.
    tail = glob.rpartition("*.")[2]
    by_tail = {".".join(name.split(".")[-1 - tail.count(".") :]): name for name in names}
    nearest = NameFinder(by_tail).nearest(tail)
    hint = f"; the nearest name is {quote(by_tail[nearest])}" if nearest else ""
    return f"this pattern of the swap table matches no module, so it splits nothing{hint}"


def build_on_meta(construct: Callable[[], Model], dtype: torch.dtype, source: str) -> Model:
    """Call `construct`. Parameters get no memory and no values, but buffers are computed."""
    with blaming_config(source), _WeightsOnMeta():
        model = construct()
    # Where half precision is known to overflow, or to choose other experts.
    wide = {*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())}
    if dtype == torch.float16:
        wide.update(getattr(model, "_keep_in_fp32_modules", None) or ())
    fresh: dict[torch.Tensor, nn.Parameter] = {}
    for name, old in list(model.named_parameters(remove_duplicate=False)):
        chosen = torch.float32 if any(f".{part}." in f".{name}." for part in wide) else dtype
        empty = torch.empty(old.shape, dtype=chosen, device="meta")
        owner, _, attribute = name.rpartition(".")
        new = fresh.setdefault(old, nn.Parameter(empty, requires_grad=False))
        setattr(model.get_submodule(owner), attribute, new)
    return model


def transformers_config(
    config_class: type[Any], stated: Mapping[str, Any], source: str, also: Collection[str] = ()
) -> Any:
    """A config with only the architecture's own settings, and those named in `also`.

    transformers acts on other keys: `attn_implementation` can name a kernel that it downloads
    and runs. Such keys never reach it.
    """
    from transformers import PreTrainedConfig

    settings = Settings(stated)
    defaults = config_class().to_dict()
    for key in ("quantization_config", "per_layer_config"):
        if settings.get(key) and not defaults.get(key):
            settings.reject(key, "this architecture does not support the setting")
    own = defaults.keys() - PreTrainedConfig().to_dict().keys()
    own |= {"is_encoder_decoder", "tie_word_embeddings", *also}
    values = {key: value for key, value in stated.items() if key in own}
    if defaults.get("per_layer_config") and settings.get("per_layer_config") is not None:
        layers = settings.within(settings.section("per_layer_config"))
        values["per_layer_config"] = {
            layer: {key: value for key, value in layers.section(layer).items() if key in own}
            for layer in layers.values
        }
    for key, value in values.items():
        if type(defaults.get(key)) is int and type(value) is float and value.is_integer():
            values[key] = int(value)  # Some JSON writers have one kind of number.
        if key in _DEPTHS:
            settings.size(key, 1)
        # Other such settings may be 0, negative or lists, as `num_kv_shared_layers` is 0.
        if key.endswith("_layers") and isinstance(value, int | float) and value > MAX_LAYERS:
            settings.reject(key, f"at most {MAX_LAYERS} layers are built")
    settings.check(f"the config of {source}")
    with blaming_config(source):
        return config_class(**values)


@contextlib.contextmanager
def blaming_config(source: str) -> Iterator[None]:
    """Libraries meet a bad setting with whichever exception their arithmetic happens to raise."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        cause = quote(" ".join(str(error).split()))
        raise CheckpointError(
            f"the config of {source} cannot be used: its model fails with "
            f"{type(error).__name__} {cause}; correct the setting"
        ) from error


class SkippingInitialisers(TorchFunctionMode):
    """Initialising does nothing on the meta device, but imports seconds' worth of torch."""

    _NAMES = frozenset({"normal_", "uniform_", "kaiming_uniform_", "constant_", "fill_", "zero_"})

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.arange and any(type(a) is int and a > _MAX_POSITIONS for a in args):
            raise ValueError(f"a table of {max(args):,} positions; the limit is {_MAX_POSITIONS:,}")
        name, target = getattr(func, "__name__", ""), args[0] if args else kwargs.get("tensor")
        if name in self._NAMES and isinstance(target, torch.Tensor) and target.is_meta:
            return target
        return func(*args, **kwargs)


class _WeightsOnMeta(SkippingInitialisers):
    """Weights start as `empty`, `ones` and the like, while buffers are computed from `arange`.

    A buffer that does land on the meta device is refused by the plan. Unlike a hook on parameter
    registration, this affects one thread, and never asks for the memory of a large weight.
    """

    _FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in self._FACTORIES:
            return func(*args, **{**(kwargs or {}), "device": "meta"})
        return super().__torch_function__(func, types, args, kwargs)
