"""The Hub's failures, in words that name the cure."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import errors

from shardload.loader.core.errors import CheckpointError, quote


@contextmanager
def explained(repository: str, revision: str | None) -> Iterator[None]:
    name = quote(repository)
    try:
        yield
    except CheckpointError:
        raise
    except errors.GatedRepoError:
        raise CheckpointError(
            f"{name} is gated: accept its terms on the Hub, then set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"{name} has no revision {quote(revision)}") from None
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
    except Exception as error:  # The HTTP library, and so its errors, varies by release.
        raise CheckpointError(
            f"{name} is not a local path, and fetching it from the Hub failed: {quote(str(error))}"
        ) from error
