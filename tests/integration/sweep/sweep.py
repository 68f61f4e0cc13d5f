"""Every causal and image-text architecture of transformers, shrunk, on two and three real ranks.

make test-models                        # fails if docs/reference/models.md is out of date
make test-models ARGS="gemma3 gpt_oss"  # only these
make test-models ARGS=--write           # updates that page
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
os.environ.update(
    TRANSFORMERS_VERBOSITY="critical", GLOO_SOCKET_IFNAME="lo", PYTHONWARNINGS="ignore"
)

import sweep_page
import torch
from sweep_page import Row

from rank_pool import RankPool
from shardload import CheckpointError
from shrunk_comparison import compare_on_rank, read_reference, save_with_reference
from shrunk_models import CLASS_NAMES, shrunk_model

RUNS = ((2, {"expert_parallel": True}), (3, {}))


def try_architecture(ranks, task, model_type, folder):
    """Its row of the page, and the error that explains it."""
    try:
        if not (folder / "reference.pickle").exists():
            save_with_reference(shrunk_model(model_type, task), folder)
    except ImportError as error:
        return Row(sweep_page.NEEDS_PACKAGE), error
    except Exception as error:
        return Row(sweep_page.NOT_SHRUNK), error
    for size, options in RUNS:
        try:
            report, *_ = ranks.run(size, compare_on_rank, folder, **options)
        except AssertionError as error:
            return Row(sweep_page.WRONG), error
        except CheckpointError as error:
            return Row(sweep_page.REFUSED), error
        except Exception as error:
            return Row(sweep_page.RAISES), error
    return Row.passed("image" in read_reference(folder)["prompts"], report), None


def sweep(chosen, root, explain):
    rows = {}
    with contextlib.closing(RankPool()) as ranks:
        for task, names in CLASS_NAMES.items():
            for model_type in sorted(names.keys() & chosen if chosen else names):
                start = time.monotonic()
                row, error = try_architecture(ranks, task, model_type, root / task / model_type)
                rows[task, model_type] = row
                cause = " ".join(f"{type(error).__name__}: {error}".split())[:300] if error else ""
                seconds = f"{time.monotonic() - start:.1f} s"
                print(task, model_type, *filter(None, row), seconds, cause, sep=" | ", flush=True)
                if error and explain:
                    print("".join(traceback.format_exception(error))[-2000:])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", help="by default, all")
    parser.add_argument("--write", action="store_true", help="put the results on the page")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and reuse the models")
    parser.add_argument("--explain", action="store_true", help="print tracebacks")
    arguments = parser.parse_args()
    if unknown := set(arguments.model_types).difference(*CLASS_NAMES.values()):
        parser.error(f"transformers has no such model types: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        rows = sweep(set(arguments.model_types), arguments.keep or Path(scratch), arguments.explain)
    if arguments.write:
        sweep_page.write(rows)
    problems = sweep_page.problems(rows, complete=not arguments.model_types)
    print(*problems, sweep_page.summary(rows), sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
