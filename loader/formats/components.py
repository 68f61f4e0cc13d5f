"""A checkpoint of several components, each of which is a model with its own config."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shardload.loader.core.checkpoint import Checkpoint, Export, derived
from shardload.loader.core.config import JsonObject
from shardload.loader.core.errors import quote, refuse_if
from shardload.loader.core.files import Folder
from shardload.loader.core.names import dotted
from shardload.loader.core.report import Note
from shardload.loader.storage.local import LocalFolder, refuse_if_forbidden

INDEX = "model_index.json"
SCHEDULER_CONFIG = "scheduler_config.json"
MAX_COMPONENTS = 64

CONFIGS = "component_configs"
WEIGHTLESS = re.compile(r"Tokenizer|Scheduler|Processor|FeatureExtractor")
_Value = TypeVar("_Value")


@dataclass(frozen=True, eq=False, repr=False)
class Pipeline(Checkpoint):
    """Each name starts with its component, as in `vae.decoder.conv_in.weight`.

    The config is model_index.json, with the components' own under "component_configs".
    """

    exports: Mapping[str, Export] = field(default_factory=dict)
    """The `export` of each component that has one."""

    @property
    def classes(self) -> dict[str, str]:
        """The class that the index names for each component, also for those without weights."""
        return classes_in(self.config or {}, self.source)

    @property
    def weightless(self) -> list[str]:
        return [name for name, kind in self.classes.items() if WEIGHTLESS.search(kind)]

    @property
    def configs(self) -> Mapping[str, JsonObject | None]:
        configs: Mapping[str, JsonObject | None] = (self.config or {}).get(CONFIGS, {})
        return configs

    def index(self) -> JsonObject:
        """The content of model_index.json, for the components that are left."""
        gone = self.classes.keys() - {*self.weightless, *self.components()}
        index = {key: value for key, value in (self.config or {}).items() if key != CONFIGS}
        return index_without(index, gone)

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
            source_of(self.source, name),
            folder,
            self.files,
            self.configs.get(name),
            _below(name, self.metadata),
            export=self.exports.get(name),
            spare_files=self.spare_files,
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
        notes += notes_of(name, after.notes)
    config = {**(checkpoint.config or {}), CONFIGS: configs}
    return derived(checkpoint, tensors, notes).with_config(config)


def exports_in(checkpoint: Checkpoint) -> list[Export]:
    """Of a model, or of the components of a pipeline."""
    if isinstance(checkpoint, Pipeline):
        return list(checkpoint.exports.values())
    return [checkpoint.export] if checkpoint.export else []


def files_in(folder: Folder) -> list[str]:
    """Like `folder.names()`, but a folder that does not exist has none."""
    if isinstance(folder, LocalFolder) and not os.path.isdir(folder.path):
        refuse_if_forbidden(folder.path)
        return []
    return folder.names()


def classes_in(index: Mapping[str, Any], source: str) -> dict[str, str]:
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


def index_without(index: JsonObject, names: Iterable[str]) -> JsonObject:
    return {**index, **{name: [None, None] for name in names}}


def source_of(source: str, component: str) -> str:
    return f"{source.removesuffix(INDEX).rstrip('/') or '.'}/{component}"


def _below(component: str, values: Mapping[str, _Value]) -> dict[str, _Value]:
    start = dotted(component)
    return {key.removeprefix(start): v for key, v in values.items() if key.startswith(start)}


def notes_of(component: str, notes: Iterable[Note]) -> list[Note]:
    return [
        note._replace(name=component + ("/" if note.kind == "ignored_file" else ".") + note.name)
        for note in notes
    ]
