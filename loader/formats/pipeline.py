"""Folders of several components, as diffusers and mflux write them, opened as one checkpoint."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, quote, quote_some, refuse_if
from shardload.loader.core.files import Folder
from shardload.loader.core.jsonfile import JsonObject
from shardload.loader.core.patterns import as_patterns, dotted, matches
from shardload.loader.core.report import Note
from shardload.loader.core.surgery import derived
from shardload.loader.families.flux import configs as pipeline_config
from shardload.loader.formats.layout import WEIGHT_SUFFIXES
from shardload.loader.sources.folder import read_optional_json
from shardload.loader.sources.local import LocalFolder

INDEX = "model_index.json"
SCHEDULER_CONFIG = "scheduler_config.json"
MAX_COMPONENTS = 64

_CONFIGS = "component_configs"
_WEIGHTLESS = re.compile(r"Tokenizer|Scheduler|Processor|FeatureExtractor")
_Value = TypeVar("_Value")


class Pipeline(Checkpoint):
    """Each name starts with its component, as in `vae.decoder.conv_in.weight`.

    The config is model_index.json, with the components' own under "component_configs".
    """

    @property
    def classes(self) -> dict[str, str]:
        """The class that the index names for each component, also for those without weights."""
        return _classes(self.config or {}, self.source)

    @property
    def weightless(self) -> list[str]:
        return [name for name, kind in self.classes.items() if _WEIGHTLESS.search(kind)]

    @property
    def configs(self) -> Mapping[str, JsonObject | None]:
        configs: Mapping[str, JsonObject | None] = (self.config or {}).get(_CONFIGS, {})
        return configs

    def index(self) -> JsonObject:
        """The content of model_index.json, for the components that are left."""
        gone = self.classes.keys() - {*self.weightless, *self.components()}
        index = {key: value for key, value in (self.config or {}).items() if key != _CONFIGS}
        return _without(index, gone)

    def components(self) -> dict[str, Checkpoint]:
        """Each component that has tensors, as if its folder had been opened."""
        found = {name: self._component(name) for name in self.classes}
        return {name: component for name, component in found.items() if component}

    def select(self, prefix: str) -> Checkpoint:
        """A component comes with its own config."""
        name, _, rest = prefix.partition(".")
        if not (component := self._component(name)):
            return super().select(prefix)
        others = (other for other in self.components() if other != name)
        left_out = [Note("skipped", other, f"outside the prefix {name}.") for other in others]
        return derived(component, component.tensors, (*self.notes, *left_out)).select(rest)

    def _component(self, name: str) -> Checkpoint:
        folder = self.folder.subfolder(name)
        return Checkpoint(
            _below(name, self.tensors),
            _source_of(self.source, name),
            folder,
            self.files,
            self.configs.get(name),
            _below(name, self.metadata),
        )


def per_component(
    checkpoint: Checkpoint, transform: Callable[[Checkpoint], Checkpoint]
) -> Checkpoint:
    """Apply a transformation that reads a model's own config, to a model or to a pipeline."""
    if not isinstance(checkpoint, Pipeline):
        return transform(checkpoint)
    tensors, configs, notes = dict(checkpoint), dict(checkpoint.configs), []
    for name, before in checkpoint.components().items():
        after = transform(before)
        for removed in before.keys() - after.keys():
            del tensors[f"{name}.{removed}"]
        tensors.update((f"{name}.{key}", value) for key, value in after.items())
        configs[name] = after.config
        notes += _notes_of(name, after.notes)
    config = {**(checkpoint.config or {}), _CONFIGS: configs}
    return derived(checkpoint, tensors, notes).with_config(config)


def files_in(folder: Folder) -> list[str]:
    """Like `folder.names()`, but a folder that does not exist has none."""
    return [] if isinstance(folder, LocalFolder) and not folder.path.is_dir() else folder.names()


def open_pipeline(
    folder: Folder, named: str | None, source: str, options: Mapping[str, Any]
) -> Checkpoint | None:
    """None if `folder` is an ordinary checkpoint.

    Components that the options `prefix` and `ignore` rule out are neither read nor downloaded.
    """
    if named not in (None, INDEX):
        return None
    stated = read_optional_json(folder, INDEX)
    if stated is None and not _lacks_only_its_index(folder):
        return None
    index = pipeline_config.FLUX_INDEX if stated is None else stated
    classes = _classes(index, source)
    unwanted = _unwanted(classes, options, source)
    weighted = [n for n in classes if n not in unwanted and not _WEIGHTLESS.search(classes[n])]
    if not weighted:
        raise CheckpointError(f"no component of {source} that has weights is left to load")
    parts = _open_components(folder, weighted, source, options)

    notes = [Note("skipped", name, reason) for name, reason in unwanted.items()]
    notes += [
        Note("ignored_file", name, "not in the folder of a component")
        for name in folder.names()
        if name.endswith(WEIGHT_SUFFIXES) and not name.startswith(".")
    ]
    # Where a copy came from is no part of what ranks compare.
    configs = {
        name: part.config and {k: v for k, v in part.config.items() if k != "_name_or_path"}
        for name, part in parts.items()
    }
    absent = set(unwanted)
    for name in sorted(classes.keys() - unwanted - parts.keys()):
        inner = folder.subfolder(name)
        if SCHEDULER_CONFIG in files_in(inner):
            configs[name] = read_optional_json(inner, SCHEDULER_CONFIG)
        elif stated is None and name == "scheduler" and configs.get("transformer"):
            configs[name] = pipeline_config.scheduler_config(configs["transformer"] or {})
        elif stated is None and not files_in(inner):
            absent.add(name)
            notes.append(Note("warning", name, f"{inner} is missing, so the pipeline has none"))
    return Pipeline(
        {f"{name}.{key}": value for name, part in parts.items() for key, value in part.items()},
        source,
        folder,
        tuple(file for part in parts.values() for file in part.files),
        {**_without(index, absent), _CONFIGS: configs},
        {f"{name}.{k}": v for name, part in parts.items() for k, v in part.metadata.items()},
        (*notes, *(note for name, part in parts.items() for note in _notes_of(name, part.notes))),
    )


def _lacks_only_its_index(folder: Folder) -> bool:
    """mflux's exports have no model_index.json, and its downloads may have no JSON at all."""
    if "config.json" in folder.names():
        return False
    return any(name.endswith(".safetensors") for name in files_in(folder.subfolder("transformer")))


def _classes(index: Mapping[str, Any], source: str) -> dict[str, str]:
    classes, problems = {}, []
    for name, entry in index.items():
        # Other entries are settings of the pipeline.
        if name.startswith("_") or not isinstance(entry, list) or len(entry) != 2:
            continue
        if isinstance(entry[1], str) and re.fullmatch(r"\w{1,100}", name, re.ASCII):
            classes[name] = entry[1].strip()
        elif any(isinstance(part, str) for part in entry):
            problems.append(f'{quote(name)}: {quote(entry)} is not "folder": [library, class]')
    if len(classes) > MAX_COMPONENTS:
        problems.append(f"it has {len(classes):,} components; the limit is {MAX_COMPONENTS}")
    refuse_if(problems, f"the {INDEX} of {source} cannot be used")
    return classes


def _unwanted(
    classes: Mapping[str, str], options: Mapping[str, Any], source: str
) -> dict[str, str]:
    """The components that the user leaves out, with the reason."""
    if prefix := options.get("prefix"):
        weighted = [name for name, kind in classes.items() if not _WEIGHTLESS.search(kind)]
        chosen = prefix.partition(".")[0]
        if chosen not in weighted:
            raise CheckpointError(
                f"no name in {source} starts with {quote(prefix)}; "
                f"its components are {quote_some(weighted)}"
            )
        return {name: f"outside the prefix {dotted(chosen)}" for name in classes if name != chosen}
    patterns = [pattern.removesuffix(".*") for pattern in as_patterns(options.get("ignore") or ())]
    # A glob that fits a component's name need not fit its tensors' names, unless it ends in `*`.
    whole = [p for p in patterns if p.endswith("*") or not re.search(r"[*?[]", p)]
    return {name: "ignored, as asked" for name in classes if matches(name, whole)}


def _open_components(
    folder: Folder, names: list[str], source: str, options: Mapping[str, Any]
) -> dict[str, Checkpoint]:
    from shardload.loader.formats import open_folder  # That module imports this one.

    listings = {name: files_in(folder.subfolder(name)) for name in names}
    refuse_if(
        [f"{quote(name)} is missing or empty" for name in names if not listings[name]],
        f"{source} lacks components; download or copy them again, or leave them out with ignore",
    )
    variant = options.get("variant")
    mark = re.compile(rf"\.{re.escape(variant or '')}[.-]")
    with_variant = [name for name in names if variant and any(map(mark.search, listings[name]))]
    parts = {}
    for name in names:
        # As in diffusers, a component without the variant has its plain files. If none has it,
        # opening the first one says which variants there are.
        falls_back = bool(with_variant) and name not in with_variant
        part = open_folder(
            folder.subfolder(name),
            None,
            _source_of(source, name),
            variant=None if falls_back else variant,
            key=options.get("key"),
        )
        if not part:
            raise CheckpointError(f"{part.source} has no tensors; download or copy it again")
        if falls_back:
            note = Note("skipped", "*", f"it has no {variant} variant, so its plain files are read")
            part = derived(part, part.tensors, [note])
        names_its_class = not {"model_type", "_class_name"}.isdisjoint(part.config or ())
        parts[name] = part if names_its_class else pipeline_config.with_inferred_config(part)
    return parts


def _without(index: JsonObject, names: Iterable[str]) -> JsonObject:
    return {**index, **{name: [None, None] for name in names}}


def _source_of(source: str, component: str) -> str:
    return f"{source.removesuffix(INDEX).rstrip('/') or '.'}/{component}"


def _below(component: str, values: Mapping[str, _Value]) -> dict[str, _Value]:
    start = dotted(component)
    return {key.removeprefix(start): v for key, v in values.items() if key.startswith(start)}


def _notes_of(component: str, notes: Iterable[Note]) -> list[Note]:
    return [
        note._replace(name=component + ("/" if note.kind == "ignored_file" else ".") + note.name)
        for note in notes
    ]
