"""shardload fetch"""

from shardload.cli import flags, output
from shardload.cli.loading import open_with_progress
from shardload.loader.core.errors import UsageError
from shardload.loader.core.files import CACHE_VARIABLE, cache_folder


def command(source: flags.Source, *, opening: flags.Opening, as_json: flags.Json = False) -> None:
    """Fill the disk cache from a bucket or a web server.

    Later loads on this host then ask the store only for the files' versions.
    """
    from shardload.loader.storage.cache_filling import fill_cache

    if not cache_folder():
        raise UsageError(f"there is no cache to fill; give --cache FOLDER, or set {CACHE_VARIABLE}")
    checkpoint = open_with_progress(source, **opening.options)
    with output.progress_bar("Fetching") as progress:
        fetched, nbytes = fill_cache(checkpoint, progress or (lambda *_: None))
    if as_json:
        output.say_json({"source": checkpoint.source, "bytes": nbytes, "bytes_fetched": fetched})
    else:
        sizes = output.size_text(nbytes), output.size_text(fetched)
        output.say("The cache has {} of this source, of which {} was fetched now".format(*sizes))
