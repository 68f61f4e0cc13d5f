"""The sizes past which input is refused. docs/guides/loading.md lists them for users.

An expert model of 1T parameters has about 200,000 tensors, and 25 MB each of index and headers.
"""

MAX_HEADER_BYTES = 100_000_000  # The safetensors format's own limit.
MAX_INDEX_BYTES = 256_000_000
MAX_CONFIG_BYTES = 16_000_000
MAX_TENSORS = 2_000_000
MAX_DIMENSIONS = 32
MAX_GGUF_TENSORS = 100_000  # In one file, which stacks its experts.
MAX_GGUF_KEYS = 10_000
MAX_GGUF_STRINGS = 4_000_000  # The largest vocabularies have 800,000 tokens and merges.
MAX_RANKS = 1024
MAX_TRAINER_RANKS = 16_384
MAX_PIECES = 2_000_000  # Of a trainer's save, which has one for each tensor and rank.
MAX_JSON_DEPTH = 64
MAX_JSON_CONTAINERS = 3 * MAX_TENSORS + 100  # A header has an object and two arrays per tensor.
