"""Published models at their real sizes, as sparse files, planned for eight ranks."""

import json
import math
import re
from pathlib import Path

import pytest
from releases import RELEASES, nbytes

from support import cli

HELD = ("DeepSeek-V3", "Qwen3-Next-80B-A3B-Instruct", "gemma-4-31B-it", "gpt-oss-120b")
PACKED = ("DeepSeek-V3", "Qwen3-32B-AWQ", "gpt-oss-120b")


@pytest.mark.parametrize("name", RELEASES)
def test_every_tensor_is_placed_or_knowingly_skipped(name, tmp_path):
    release = RELEASES[name]
    parts, parameters = release.write_headers(tmp_path)
    try:
        if isinstance(release.counts, int):
            assert parameters == release.counts
        else:
            assert len(parts) == release.counts[0]
            elements = sum(math.prod(part.shape) for part in parts.values())
            assert release.counts[1] in (elements, None)
        result = cli("plan", tmp_path, "--tp", 8, "--json")
    finally:
        for path in tmp_path.glob("*.safetensors"):
            path.unlink()  # A backup tool would not know that it is empty.
    assert result.returncode == 0, result.stderr[-2000:]
    plan, is_unused = json.loads(result.stdout), re.compile(release.skipped).fullmatch
    warnings = [note["reason"] for note in plan["notes"] if note["kind"] == "warning"]
    assert [reason for reason in warnings if "own code is never used" not in reason] == []
    skipped = [note["name"] for note in plan["notes"] if note["kind"] == "skipped"]
    assert [name for name in skipped if not is_unused(name)] == []
    assert bool(skipped) == any(map(is_unused, parts))
    used = sum(nbytes(p) for name, p in parts.items() if p.content is None and not is_unused(name))
    reads = [rank["bytes_read"] for rank in plan["ranks"]]
    print(f"{name}: the busiest rank reads {8 * max(reads) / used:.2f} eighths")
    assert used <= sum(reads) and max(reads) < 1.5 * used / 8
    if name in HELD:
        rows = release.rows(release.config())
        sizes = (math.prod(shape) for names, _, shape in rows for n in names if not is_unused(n))
        held = max(rank["bytes_held"] for rank in plan["ranks"]) / (2 * sum(sizes))
        print(f"{name}: the fullest rank holds {8 * held:.3f} eighths")
        assert 1 <= 8 * held <= 1.2
    if name in PACKED:
        packed = max(rank["bytes_packed"] for rank in plan["ranks"]) / used
        print(f"{name}: packed, it holds {8 * packed:.3f} eighths of the files")
        assert 1 <= 8 * packed <= 1.15


def test_the_docs_list_each_release_with_what_is_checked():
    page = (Path(__file__).parents[3] / "docs/reference/models.md").read_text()
    rows = [line.split(" | ") for line in page.partition("\n## Arch")[0].splitlines()]
    listed = {row[0].strip("| "): (row[2], row[3].strip("| ")) for row in rows if len(row) == 4}
    for name, release in RELEASES.items():
        source = "total" if isinstance(release.counts, int) else "listing"
        assert listed[name] == (source, "values" if release.has_small_copy else "headers only")
