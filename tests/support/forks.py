"""Forked processes, which need not import an engine again."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def in_children(function, *calls):
    """`function(*arguments)` for each of `calls`, side by side."""
    with ProcessPoolExecutor(len(calls), multiprocessing.get_context("fork")) as pool:
        jobs = [pool.submit(_call, function, arguments) for arguments in calls]
        try:
            return [job.result(timeout=1200) for job in jobs]
        except TimeoutError:
            for child in multiprocessing.active_children():
                child.kill()
            raise


def _call(function, arguments):
    try:
        return function(*arguments)
    except (Exception, KeyboardInterrupt):
        raise
    except BaseException as error:  # pytest's own failures cannot be pickled.
        raise AssertionError(repr(error)) from error
