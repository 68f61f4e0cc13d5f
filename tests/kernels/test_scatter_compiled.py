"""The kernel as a launch compiles it for an A100 and an H100, which needs no GPU."""

import functools
import re
from unittest import mock

import pytest
import torch
from triton.backends.compiler import GPUTarget

from shardload.loader.transfer.cuda.kernel import scatter
from shardload.loader.transfer.cuda.packing import pack
from shardload.loader.transfer.cuda.unpacking import unpack_with_triton
from transfer_cases import Cases

SLOT_BYTES = 4096


class CompileOnly:
    """Takes the arguments of the product's own launch, and stops where a GPU would be needed."""

    def __init__(self, capability, folder):
        self._driver = mock.Mock()
        self._driver.active.get_current_device.return_value = f"sm_{capability}"
        self._driver.active.get_current_target.return_value = GPUTarget("cuda", capability, 32)
        self._folder = folder

    def __getitem__(self, grid):
        return functools.partial(self._compile, grid=grid)

    def _compile(self, *arguments, **options):
        self._kernel = scatter.run(*arguments, warmup=True, **options)

    def kernel_for(self, dtype, count=1):
        cases = Cases(self._folder / "data")
        for _ in range(count):
            cases.add(torch.ones(3), dtype)
        (cargo,) = pack(cases.pieces(), SLOT_BYTES)
        slot = torch.empty(SLOT_BYTES, dtype=torch.uint8)
        with (
            mock.patch("triton.runtime.jit.driver", self._driver),
            mock.patch.dict("os.environ", TRITON_CACHE_DIR=str(self._folder)),
        ):
            unpack_with_triton(self, cargo, 1, slot, torch.zeros(count, dtype=torch.int32))
        return self._kernel


@pytest.fixture(scope="module", params=[80, 90])
def compiler(request, tmp_path_factory):
    return CompileOnly(request.param, tmp_path_factory.mktemp("triton"))


@pytest.fixture
def compiled(compiler):
    """The kernel without casts, and with them."""
    return {False: compiler.kernel_for(torch.float32), True: compiler.kernel_for(torch.float16)}


def accesses(kernel, kind):
    """The size in bytes of each load ("ld") or store ("st") of global memory."""
    found = re.findall(rf"\b{kind}\.global(?:\.v(\d))?\.[a-z](\d+)", kernel.asm["ptx"])
    return [int(count or 1) * int(bits) // 8 for count, bits in found]


def test_there_is_machine_code(compiled):
    assert all(kernel.asm["cubin"].startswith(b"\x7fELF") for kernel in compiled.values())


@pytest.mark.parametrize("kind", ["ld", "st"])
def test_the_aligned_path_moves_16_bytes_at_a_time(compiled, kind):
    # A thread has 4 groups: of 16 bytes, or of 8 floats of each of the four types.
    assert accesses(compiled[False], kind).count(16) == 4
    assert accesses(compiled[True], kind).count(16) == 4 + 4 * 8 * (2 + 2 + 4 + 8) // 16


def test_casts_round_to_nearest_even_and_keep_subnormals(compiled):
    ptx = compiled[True].asm["ptx"]
    narrowing = r"\bcvt((?:\.\w+)*?)\.(f16|bf16|f32)(?:x2)?\.(f32|f64)\b"
    assert set(re.findall(narrowing, ptx)) == {
        (".rn", "f16", "f32"),
        (".rn", "bf16", "f32"),
        (".rn", "f32", "f64"),
    }
    assert ".ftz" not in ptx


def test_a_load_compiles_no_more_than_those_two(compiler, compiled):
    assert all(compiler.kernel_for(torch.float32, n) is compiled[False] for n in (2, 16, 17))
