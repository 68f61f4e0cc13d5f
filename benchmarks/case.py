"""What a case is made of: files, contenders and targets. The cases themselves are in `cases`."""

import json
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from benchmarks import checkpoints
from benchmarks.checkpoints import Config

ROOT = Path(__file__).parents[1]
OURS = "shardload"
TINY = checkpoints.SMALL | {"hidden_size": 512}


@dataclass(frozen=True)
class Files:
    """A folder that is written once and kept. It has a tiny twin, for warm-ups and `--small`."""

    name: str
    config: Config
    write: Callable[..., object] = checkpoints.write_checkpoint
    """Takes the folder and the config, and then the folder of `base` if there is one."""
    _: KW_ONLY
    base: "Files | None" = None
    file: str = ""
    """What in the folder is loaded, if not all of it."""
    replaceable: bool = False
    """Whether `--checkpoint` stands in for it."""
    keep: bool = True

    def sized(self, tiny: bool) -> Config:
        return self.config | TINY if tiny else self.config

    def folder(self, root: Path, tiny: bool) -> Path:
        """Named after the config too, so that a changed case never finds stale files."""
        return root / f"{self.name}-{zlib.crc32(json.dumps(self.sized(tiny)).encode()):08x}"


class Host(NamedTuple):
    """A process that imports once, and forks for each run."""

    name: str
    python: str = sys.executable
    first: str = ""
    """Code that must run before torch is imported."""


@dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[[Any], Any]
    """Takes a `Run`, and times its work with `run.timed()`. A load returns its weights."""
    _: KW_ONLY
    source: Files | None = None
    """In place of the case's."""
    others: Sequence[Files] = ()
    needs: Sequence[str] = ()
    """Modules, which are imported before the clock starts. Without them it is absent."""
    host: Host | None = None
    """By default, the harness's own process forks."""
    peer: bool = False
    """`--no-peers` leaves it out, and the case does not fail with it."""
    optional: bool = False
    """The case does not fail with it."""
    checked: bool = True
    """Whether its weights must equal those of the case's other checked contenders."""
    alone: bool = False
    """One process, however many ranks the case has."""
    settings: Sequence[int | None] = (None,)
    """Each is tried once as `run.setting`, and the quickest is then repeated."""


class Target(NamedTuple):
    """A bound on a contender's figure, divided by the reference's if there is one.

    With no bound, the ratio is only shown.
    """

    reference: str | None
    at_most: float | None = None
    at_least: float | None = None
    contender: str = OURS
    figure: str = "seconds"


@dataclass(frozen=True)
class Case:
    name: str
    source: Files
    contenders: Sequence[Contender]
    targets: Sequence[Target] = ()
    _: KW_ONLY
    state: Literal["warm", "cold", "idle", "as it is"] = "warm"
    """Of the page cache. Idle is warm, with memory that has lain unused."""
    size: int = 1
    """Of the tensor-parallel group."""
    ranks: int = 1
    """How many of the group are real processes."""
    spare: float | None = 0.25
    """Memory to touch beside the weights, as a share of the model. None touches nothing."""
    warm_up: bool = True
    """Whether each run first does its work on the tiny files, to leave the imports out."""
    small_too: bool = False
    """Whether each run also times the tiny files. A warm one that warms up does so anyway."""
    rounds: Callable[[int], int] = lambda repeats: repeats
    uncounted: int = 0
    """Rounds before those that count."""
    timeout: float = 180
    installed: Mapping[str, str] = field(default_factory=dict)
    """Paths in the repository that it needs, each with the command that makes it."""
    around: Callable[[list[Path]], AbstractContextManager[Any]] = nullcontext
    """Takes the case's folders, and runs a server for all runs. It yields `run.service`."""

    @property
    def on_gpu(self) -> bool:
        return self.name.startswith("gpu")

    def files_of(self, contender: Contender) -> list[Files]:
        return [contender.source or self.source, *contender.others]


class Options(NamedTuple):
    """What the command line says about every run of a case."""

    folder: Path
    small: bool
    checkpoint: Path | None
    device: str

    def path(self, files: Files, tiny: bool = False) -> Path:
        if self.checkpoint and files.replaceable and not tiny:
            return self.checkpoint
        return files.folder(self.folder, tiny or self.small)
