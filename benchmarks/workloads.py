"""The shapes that are timed: experts of public MoE models, in uneven, unaligned groups."""

import functools
from typing import NamedTuple

import numpy as np


class Workload(NamedTuple):
    """`rows` tokens of width `k`, multiplied by `groups` weights `[k, n]`.

    For a SwiGLU layer, `k` is the model's width and `n` the expert's.
    """

    name: str
    groups: int
    rows: int
    k: int
    n: int
    skewed: bool = False  # the router sends half the tokens to one expert
    capacity: int = 1  # the buffer holds this many times `rows`

    def sizes(self) -> np.ndarray:
        """Group sizes from experts whose popularity varies by about a third."""
        rng = np.random.default_rng(0)
        popularity = rng.dirichlet(np.full(self.groups, 10.0))
        if self.skewed:
            popularity[0] = popularity[1:].sum()
            popularity /= popularity.sum()
        return rng.multinomial(self.rows, popularity).astype(np.int32)

    def shrunk(self, factor: int) -> "Workload":
        """The workload with every dimension divided by about `factor`."""
        if factor == 1:
            return self
        k, n = (max(128, width // factor // 32 * 32) for width in (self.k, self.n))
        rows = max(8, self.rows // factor // 8 * 8)
        return self._replace(groups=max(3, self.groups // factor), rows=rows, k=k, n=n)


class Serving(NamedTuple):
    """Batches of `tokens` that pass through `layers` layers, each with a routing of its own."""

    model: str
    groups: int
    top_k: int
    k: int
    n: int
    clamped: bool = False  # gpt-oss's activation and biases
    tokens: int = 1
    layers: int = 1
    crowded: bool = False  # nine tokens in ten pick the same expert
    padded: bool = False  # the last seven eighths of the tokens have ids of -1

    @property
    def name(self) -> str:
        routing = (
            ", given ids, most on one expert" * self.crowded + ", given ids, most -1" * self.padded
        )
        return f"{self.model}, {self.tokens} token{'s' * (self.tokens > 1)}{routing}"

    def on(self, tokens: int) -> "Serving":
        """With enough layers that their weights overflow L2, and that a call outlasts dispatch."""
        return self._replace(tokens=tokens, layers=16 if tokens <= 128 else 4)

    def shrunk(self, factor: int) -> "Serving":
        """The same tokens through fewer and smaller layers."""
        if factor == 1:
            return self
        k, n = (max(128, width // factor // 128 * 128) for width in (self.k, self.n))
        groups, layers = max(3, self.groups // factor), max(2, self.layers // factor)
        return self._replace(groups=groups, top_k=2, k=k, n=n, layers=layers)


@functools.cache
def expert_ids(w: Serving) -> np.ndarray:
    """Ids `[layers, tokens, top_k]`, distinct for each token, and as uneven as `Workload.sizes`."""
    rng = np.random.default_rng(0)
    popularity = rng.dirichlet(np.full(w.groups, 10.0), (w.layers, 1))
    arrival = rng.exponential(size=(w.layers, w.tokens, w.groups)) / popularity
    if w.crowded:
        arrival[np.arange(w.layers), w.tokens // 10 :, popularity[:, 0].argmax(axis=1)] = 0
    ids = arrival.argsort()[..., : w.top_k].astype(np.int32)
    if w.padded:
        ids[:, w.tokens // 8 :] = -1
    return ids


TRAIN = (
    Workload("deepseek-v3 up", 8, 32768, 7168, 4096),
    Workload("deepseek-v3 down", 8, 32768, 2048, 7168),
    Workload("qwen3-30b up", 128, 65536, 2048, 1536),
    Workload("qwen3-30b down", 128, 65536, 768, 2048),
    Workload("mixtral up", 8, 16384, 4096, 28672),
    Workload("gpt-oss up", 32, 32768, 2880, 5760),
)
DECODE = (
    Workload("deepseek-v3 decode", 32, 512, 7168, 4096),
    Workload("qwen3-30b decode", 128, 512, 2048, 1536),
)
LAYERS = (
    Workload("deepseek-v3", 8, 32768, 7168, 2048),
    Workload("qwen3-30b", 128, 65536, 2048, 768),
    Workload("mixtral", 8, 16384, 4096, 14336),
)
TOP_K = 8
MIXTURES = (  # 8,192, 32,768 and 24,576 tokens, with a row for each of their choices
    LAYERS[1],
    Workload("qwen3-30b 32k", 128, 262144, 2048, 768),
    Workload("sonic-7b", 128, 196608, 1536, 256),
    Workload("deepseek-v3, 32 experts", 32, 32768, 7168, 2048),
    Workload("512 experts", 512, 65536, 2048, 512),
)
# One device of eight, which sees the tokens of all and holds an eighth of the experts.
SHARE = Workload("qwen3-30b, one share of eight", 16, 65536, 2048, 768, capacity=8)
MEMBERS = 4  # of a batch under vmap
QWEN = Serving("qwen3-30b", 128, 8, 2048, 768)
GPT_OSS = Serving("gpt-oss", 32, 4, 2880, 2880, clamped=True)
DEEPSEEK = Serving("deepseek-v3, 32 experts", 32, 8, 7168, 2048)
SERVED_TOKENS = (1, 16, 128, 4096)
UNEVEN_BATCHES = (QWEN.on(128)._replace(crowded=True), QWEN.on(128)._replace(padded=True))
# Kernels switch at 8 and past 512 tokens, so the points are closer there.
SWEPT_TOKENS = tuple(sorted([*(2**power for power in range(14)), 7, 528]))
STACKS = tuple(
    QWEN._replace(model=f"{layers} layers", groups=32, tokens=tokens, layers=layers)
    for layers in (24, 61)
    for tokens in (1, 16)
)
PREFILL = Workload("32768 rows", 32, 32768, 4096, 1536)
DECODE_MLP = PREFILL._replace(name="256 rows", rows=256)
QUANTIZE = Workload("32768x7168", 8, 32768, 7168, 0)
COPY = Workload("2 GiB", 1, 32768, 32768, 0)

# Shapes away from the standard ones, on which a poor choice of kernel would show as a cliff.
OTHER_MODELS = tuple(
    Workload(f"{hidden}/{width}/{experts} {name}", experts, rows, k, n)
    for hidden, width, experts, rows in (
        (4096, 1536, 128, 65536),
        (2048, 512, 512, 65536),
        (2816, 704, 128, 65536),
        (5120, 8192, 16, 16384),
    )
    for name, k, n in (("up", hidden, 2 * width), ("down", width, hidden))
)
INPUT_GRADIENTS = tuple(w._replace(name=f"{w.name} dx", k=w.n, n=w.k) for w in TRAIN)
SKEWED = tuple(w._replace(name=f"{w.name} skewed", skewed=True) for w in (TRAIN[0], TRAIN[2]))
ROWS_PER_EXPERT = tuple(
    Workload(f"{rows} per expert", 32, 32 * rows, 4096, 3072)
    for rows in (1, 8, 32, 64, 128, 512, 2048, 8192)
)
EXPERT_SHARDS = (
    Workload("deepseek-v3 shard", 8, 8192, 7168, 2048),
    Workload("qwen3-30b shard", 16, 8192, 2048, 768),
)
