"""Finding the parts of an engine that a plugin builds on. Other releases may lack them."""

import importlib.metadata
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

LOAD_FORMAT = "shardload"


class MissingHook(RuntimeError):
    """The installed release of an engine lacks something that its plugin needs."""


@dataclass(frozen=True)
class HostEngine:
    name: str
    tested: str
    """The release that the plugin's tests run."""

    @contextmanager
    def importing(self) -> Iterator[None]:
        """A block that imports from the engine, or looks up its attributes."""
        try:
            yield
        except (ImportError, AttributeError) as error:
            raise MissingHook(
                f"--load-format {LOAD_FORMAT} does not work with {self.name} {self._installed()}: "
                f"{error}. Install {self.name} {self.tested}, or leave out that flag; "
                "the other load formats are not affected"
            ) from error

    def require(self, owner: str, *attributes: str) -> None:
        """Overriding a method that is gone would do nothing, and raise no error."""
        with self.importing():
            found = pkgutil.resolve_name(owner)
            for attribute in attributes:
                getattr(found, attribute)

    def _installed(self) -> str:
        try:
            return importlib.metadata.version(self.name)
        except importlib.metadata.PackageNotFoundError:
            return "as it is installed"
