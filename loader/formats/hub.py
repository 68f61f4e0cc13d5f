"""A repository on the Hugging Face Hub, as a folder whose files are downloaded on demand."""

import dataclasses
import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from shardload.loader.errors import CheckpointError, quote
from shardload.loader.files import ByteSource, LocalFile
from shardload.loader.formats.folder import Folder, HubOptions, LocalFolder


@dataclass(frozen=True)
class HubFolder:
    """Pinned to one commit, so that a push during the download cannot mix two versions."""

    repository: str
    snapshot: Path
    listing: frozenset[str]
    options: HubOptions = field(repr=False)  # May hold a token.
    prefix: str = ""

    def __str__(self) -> str:
        return f"{self.repository}/{self.prefix}".rstrip("/")

    @property
    def path(self) -> Path:
        return self.snapshot / self.prefix

    def names(self) -> list[str]:
        inside = (n.removeprefix(self.prefix) for n in self.listing if n.startswith(self.prefix))
        return sorted(name for name in inside if "/" not in name)

    def subfolder(self, name: str) -> "HubFolder":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}/")

    def weights(self, name: str) -> ByteSource:
        return LocalFile.at(self.path / name)

    def fetch(self, names: Sequence[str]) -> None:
        wanted = self.listing.intersection(self.prefix + name for name in names)
        if absent := [name for name in wanted if not (self.snapshot / name).exists()]:
            with _explained(self.repository, self.options):
                patterns = [glob.escape(name) for name in absent]
                _download(self.repository, self.snapshot.name, patterns, self.options)


def open_repository(repository: str, options: HubOptions) -> Folder:
    """The repository at the revision asked for; without the Hub, what the cache has of it."""
    revision = options.get("revision")
    with _explained(repository, options):
        if options.get("local_files_only") or constants.HF_HUB_OFFLINE:
            return _cached(repository, options)
        try:
            api = huggingface_hub.HfApi(token=options.get("token"))
            info = api.model_info(repository, revision=revision, timeout=_LISTING_SECONDS)
        except errors.RevisionNotFoundError:
            raise
        except Exception as error:  # The HTTP library, and so its errors, varies by release.
            try:
                return _cached(repository, options)
            except errors.LocalEntryNotFoundError:
                raise error from None
        listing = frozenset(file.rfilename for file in info.siblings or ())
        # Asking by the revision's name records it in the cache, which a later offline load needs.
        first = [glob.escape(name) for name in _smallest_useful(listing)]
        snapshot = _download(repository, revision, first, options)
    if snapshot.name != info.sha:
        raise CheckpointError(f"{quote(repository)} was updated while it was opened; try again")
    return HubFolder(repository, snapshot, listing, options)


_LISTING_SECONDS = 30


def _smallest_useful(listing: frozenset[str]) -> list[str]:
    configs = [name for name in listing if name.endswith(("config.json", "model_index.json"))]
    return ["config.json"] if "config.json" in listing else sorted(configs, key=len)[:1]


def _cached(repository: str, options: HubOptions) -> LocalFolder:
    # No pattern: which files must be there is decided later, as for any folder.
    offline: HubOptions = {**options, "local_files_only": True}
    return LocalFolder(_download(repository, options.get("revision"), [], offline))


def _download(
    repository: str, revision: str | None, patterns: list[str], options: HubOptions
) -> Path:
    cache_dir = options.get("cache_dir")
    return Path(
        huggingface_hub.snapshot_download(
            repository,
            revision=revision,
            allow_patterns=patterns,
            cache_dir=None if cache_dir is None else os.fspath(cache_dir),
            token=options.get("token"),
            local_files_only=options.get("local_files_only", False),
        )
    )


@contextmanager
def _explained(repository: str, options: HubOptions) -> Iterator[None]:
    name = quote(repository)
    try:
        yield
    except errors.GatedRepoError:
        raise CheckpointError(
            f"{name} is gated: accept its terms on the Hub, then set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"{name} has no revision {quote(options.get('revision'))}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise CheckpointError(
            f"{name} is neither a local path nor a model on the Hub; check the spelling, "
            "or set HF_TOKEN if it is private"
        ) from None
    except errors.LocalEntryNotFoundError:
        raise CheckpointError(
            f"{name} is not a local path or in the Hub cache, and the Hub is offline or out of "
            "reach; load it once with a connection"
        ) from None
    except Exception as error:
        raise CheckpointError(
            f"{name} is not a local path, and fetching it from the Hub failed: {quote(str(error))}"
        ) from error
