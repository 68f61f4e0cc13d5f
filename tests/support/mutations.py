"""Seeded damage to files and pickles.

SHARDLOAD_FUZZ_ROUNDS sets the length of a run, and SHARDLOAD_FUZZ_SEED its seed.
"""

import os
import pickletools
import struct
from contextlib import suppress

from shardload import CheckpointError, open_checkpoint

ROUNDS = int(os.environ.get("SHARDLOAD_FUZZ_ROUNDS", "200"))
SEED = int(os.environ.get("SHARDLOAD_FUZZ_SEED", "0"))

EDGES = [0, 1, 2, 7, 255, 2**16 - 1, 2**31 - 1, 2**32 - 1, 2**55, 2**63 - 1, 2**64 - 1]
# Opcodes without an argument, and operands of each kind.
TOKENS = [opcode.code.encode("latin-1") for opcode in pickletools.opcodes if opcode.arg is None]
TOKENS += [b"\x8a\x09" + struct.pack("<Q", edge) + b"\0" for edge in EDGES]
TOKENS += [b"J\xff\xff\xff\xff", b"G" + bytes(8), b"X\x01\0\0\x000", b"h\x01", b"h\x05", b"h\x09"]


def with_bytes_changed(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 8])):
        at = generator.randrange(len(data) + 1)
        match generator.randrange(8):
            case 0:
                del data[at : at + generator.choice([1, 8, len(data)])]
            case 1:
                data[at:at] = generator.randbytes(generator.randint(1, 4))
            case 2 | 3:
                width = generator.choice([2, 4, 8])
                data[at : at + width] = struct.pack("<Q", generator.choice(EDGES))[:width]
            case _:
                data[at : at + 1] = generator.randbytes(1)
    return bytes(data)


def with_opcodes_changed(data, generator):
    """Mostly well-formed pickles, which reach the code that interprets them."""
    starts = [position for _, _, position in pickletools.genops(data)]
    tokens = [data[a:b] for a, b in zip(starts, [*starts[1:], len(data)], strict=True)]
    for _ in range(generator.choice([1, 1, 2, 4])):
        at = generator.randrange(len(tokens))
        new = generator.choice(generator.choice([TOKENS, tokens]))
        # Popping a value and pushing another keeps the stack in step.
        tokens[at] = generator.choice([new, tokens[at] + b"0" + new, tokens[at] + b"0" + new])
    return b"".join(tokens)


def opens(path):
    try:
        checkpoint = open_checkpoint(path)
    except CheckpointError:
        return False
    for value in checkpoint.values():
        assert value.nbytes <= 1 << 30
        if value.nbytes < 1 << 16:
            with suppress(CheckpointError):  # A compressed member is checked when it is read.
                assert value.read().shape == value.shape
    return True
