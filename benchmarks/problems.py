"""The jobs that are timed: their inputs, and float32 references for samples of their results."""

import abc
import dataclasses
import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import MEMBERS, TOP_K, Serving, Workload, expert_ids

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Problem(abc.ABC):
    """One job on one workload. Its inputs are bfloat16 arrays, followed by the routing."""

    workload: Workload
    job: ClassVar[str]

    @abc.abstractmethod
    def shapes(self) -> list[Shape]:
        """The shapes of the bfloat16 inputs."""

    @abc.abstractmethod
    def probe(self, *inputs: jax.Array) -> list[jax.Array]:
        """The parts of the inputs that `expect` needs."""

    @abc.abstractmethod
    def expect(self, *probed: np.ndarray) -> list[np.ndarray]:
        """What `sample` should give."""

    @abc.abstractmethod
    def sample(self, result: Any) -> list[Any]:
        """Some entries of a result from JAX or PyTorch."""

    def routing(self) -> np.ndarray:
        return self.workload.sizes()

    def repeats(self) -> int:
        """How many times one call does the job."""
        return 1

    def make(self, seed: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        """The bfloat16 inputs, and their probed parts."""
        inputs = [_normal(shape, seed + index) for index, shape in enumerate(self.shapes())]
        return inputs, self.probe(*inputs)

    def _rows(self, group: int) -> np.ndarray:
        sizes = self.workload.sizes()
        return sizes[:group].sum() + np.arange(sizes[group])

    def _some_groups(self) -> np.ndarray:
        used = np.flatnonzero(self.workload.sizes())
        return used[_spread(len(used), 8)]

    def _some_rows(self, group: int) -> np.ndarray:
        rows = self._rows(group)
        return rows[_spread(len(rows), 8)]

    def _rows_of_some_groups(self) -> np.ndarray:
        return np.stack([self._some_rows(group) for group in self._some_groups()])


class Copy(Problem):
    job = "copy"

    def shapes(self) -> list[Shape]:
        return [(self.workload.rows, self.workload.k)]

    def probe(self, *inputs: jax.Array) -> list[jax.Array]:
        return self.sample(*inputs)

    def expect(self, *probed: np.ndarray) -> list[np.ndarray]:
        return list(probed)

    def sample(self, result: Any) -> list[Any]:
        return [result[_spread(self.workload.rows, 8)]]


class Zeroing(Problem):
    """Filling the dead rows of a layer's `y` and `dx`."""

    job = "zeroing"

    def shapes(self) -> list[Shape]:
        return [(2 * (self.workload.capacity - 1) * self.workload.rows, self.workload.k)]

    def probe(self, *inputs: jax.Array) -> list[jax.Array]:
        return []

    def expect(self, *probed: np.ndarray) -> list[np.ndarray]:
        return [np.zeros(self.workload.k, np.float32)]

    def sample(self, result: Any) -> list[Any]:
        return [result[-1]]


class Forward(Problem):
    job = "forward"

    def shapes(self) -> list[Shape]:
        w = self.workload
        return [(w.rows, w.k), (w.groups, w.k, w.n)]

    def probe(self, *inputs: jax.Array) -> list[jax.Array]:
        x, w = inputs
        columns = _spread(self.workload.n, 128)
        return [x[self._rows_of_some_groups()], w[self._some_groups()[:, None], :, columns]]

    def expect(self, *probed: np.ndarray) -> list[np.ndarray]:
        x, w = probed
        return [x @ w.mT]

    def sample(self, result: Any) -> list[Any]:
        return [result[self._rows_of_some_groups()[..., None], _spread(self.workload.n, 128)]]


class WeightGradient(Problem):
    job = "wgrad"

    def shapes(self) -> list[Shape]:
        w = self.workload
        return [(w.rows, w.k), (w.rows, w.n)]

    def probe(self, *inputs: jax.Array) -> list[jax.Array]:
        return [matrix[:, _spread(matrix.shape[1], 128)] for matrix in inputs]

    def expect(self, *probed: np.ndarray) -> list[np.ndarray]:
        x, dy = probed
        return [np.stack([x[rows].T @ dy[rows] for rows in map(self._rows, self._some_groups())])]

    def sample(self, result: Any) -> list[Any]:
        k, n = _spread(self.workload.k, 128), _spread(self.workload.n, 128)
        return [result[np.ix_(self._some_groups(), k, n)]]


class Cast(Problem):
    """Its result is a tuple of `Quantized`, one for each axis."""

    job = "quantize"

    def shapes(self) -> list[Shape]:
        return [(self.workload.rows, self.workload.k)]

    def probe(self, *inputs: jax.Array) -> list[jax.Array]:
        return [matrix[:, _spread(self.workload.k, 256)] for matrix in inputs]

    def expect(self, *probed: np.ndarray) -> list[np.ndarray]:
        return [probed[0][self._rows_of_some_groups()]]

    def sample(self, result: Any) -> list[Any]:
        index = self._rows_of_some_groups()[..., None], _spread(self.workload.k, 256)
        return [jnp.stack([quantized.dequantize()[index] for quantized in result])]


class GeluGradientCast(Cast):
    """Its result is that of `Cast`, and the bias gradient."""

    job = "dgelu"

    def shapes(self) -> list[Shape]:
        return super().shapes() * 2

    def expect(self, *probed: np.ndarray) -> list[np.ndarray]:
        x, dy = probed
        slope = 2 * math.sqrt(2 / math.pi)
        s = _sigmoid(slope * x * (1 + 0.044715 * x * x))
        dx = dy * (s + x * s * (1 - s) * slope * (1 + 3 * 0.044715 * x * x))
        dbias = np.stack([dx[self._rows(group)].sum(0) for group in self._some_groups()])
        return [*super().expect(dx), dbias]

    def sample(self, result: Any) -> list[Any]:
        quantized, dbias = result
        index = np.ix_(self._some_groups(), _spread(self.workload.k, 256))
        return [*super().sample(quantized), dbias[index]]


class Mlp(Problem):
    """A SwiGLU layer's `(y, dx, dw_in, dw_out)` from `(x, w_in, w_out, dy)`.

    The last expert is checked: `y` and `dx` on some rows, the rest on some hidden units.
    """

    job = "moe_mlp"

    def shapes(self) -> list[Shape]:
        w = self.workload
        tokens = (w.rows * w.capacity, w.k)
        return [tokens, (w.groups, w.k, 2 * w.n), (w.groups, w.n, w.k), tokens]

    def probe(self, *inputs: jax.Array) -> list[jax.Array]:
        x, w_in, w_out, dy = inputs
        expert = self._some_groups()[-1]
        return [x[self._rows(expert)], w_in[expert], w_out[expert], dy[self._rows(expert)]]

    def expect(self, *probed: np.ndarray) -> list[np.ndarray]:
        x, w_in, w_out, dy = probed
        rows, (units, both_halves) = _spread(len(x), 8), self._some_units()
        y, dx, _, _ = _swiglu_step(x[rows], w_in, w_out, dy[rows])
        _, _, dw_in, dw_out = _swiglu_step(x, w_in[:, both_halves], w_out[units], dy)
        return [y, dx, dw_in.T, dw_out]

    def sample(self, result: Any) -> list[Any]:
        y, dx, dw_in, dw_out = result
        rows = self._some_rows(self._some_groups()[-1])
        return [y[rows], dx[rows], *self.sample_of_weights(dw_in, dw_out)]

    def sample_of_weights(self, dw_in: Any, dw_out: Any) -> list[Any]:
        expert, (units, both_halves) = int(self._some_groups()[-1]), self._some_units()
        if isinstance(dw_in, tuple):
            dw_in = jnp.concatenate(dw_in, axis=2)
        return [dw_in[expert][:, both_halves].T, dw_out[expert][units]]

    def _some_units(self) -> tuple[np.ndarray, np.ndarray]:
        units = _spread(self.workload.n, 8)
        return units, np.concatenate([units, units + self.workload.n])


class MlpForward(Mlp):
    """The `y` of `Mlp`, from `(x, w_in, w_out)`."""

    job = "moe_mlp forward"

    def shapes(self) -> list[Shape]:
        return super().shapes()[:3]

    def probe(self, *inputs: jax.Array) -> list[jax.Array]:
        return super().probe(*inputs, inputs[0])

    def expect(self, *probed: np.ndarray) -> list[np.ndarray]:
        return super().expect(*probed)[:1]

    def sample(self, result: Any) -> list[Any]:
        return [result[self._some_rows(self._some_groups()[-1])]]


class BatchedMlp(Mlp):
    """`Mlp` on the same number of rows, split evenly among members that share the weights."""

    job = "batched moe_mlp"

    def routing(self) -> np.ndarray:
        return np.tile(self._member().routing(), (MEMBERS, 1))

    def _member(self) -> Mlp:
        return Mlp(self.workload._replace(rows=self.workload.rows // MEMBERS))

    def _rows(self, group: int) -> np.ndarray:
        starts = np.arange(MEMBERS)[:, None] * (self.workload.rows // MEMBERS)
        return (starts + self._member()._rows(group)).ravel()

    def _some_groups(self) -> np.ndarray:
        return self._member()._some_groups()


class RoutedLayer(Problem):
    """`Mlp` with its routing: `(y, dx, dgates, dw_in, dw_out)` from `(x, gates, w_in, w_out, dy)`.

    One token's `y` and `dx` are checked, and some hidden units of the last expert's gradients.
    """

    job = "moe_layer"

    def shapes(self) -> list[Shape]:
        w = self.workload
        _, w_in, w_out, _ = Mlp(w).shapes()
        tokens = w.rows * w.capacity // TOP_K
        return [(tokens, w.k), (tokens, TOP_K), w_in, w_out, (tokens, w.k)]

    def routing(self) -> np.ndarray:
        """Expert ids that give the workload's group sizes, on each of `capacity` devices."""
        sizes = np.tile(self.workload.sizes(), self.workload.capacity)
        ids = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        rng = np.random.default_rng(0)
        return rng.permuted(ids.reshape(TOP_K, -1), axis=1).T.copy()

    def _token(self) -> tuple[int, np.ndarray]:
        """The last token that has an expert here, and those of its choices."""
        here = self.routing() < self.workload.groups
        token = int(np.flatnonzero(here.any(axis=1))[-1])
        return token, np.flatnonzero(here[token])

    def probe(self, *inputs: jax.Array) -> list[jax.Array]:
        x, gates, w_in, w_out, dy = inputs
        ids, (token, choices), last = self.routing(), self._token(), self._some_groups()[-1]
        experts, (tokens, chosen) = ids[token, choices], np.nonzero(ids == last)
        of_token = [x[token, None], gates[token, choices], w_in[experts], w_out[experts]]
        of_expert = [x[tokens], gates[tokens, chosen], w_in[last], w_out[last]]
        return [*of_token, dy[token, None], *of_expert, dy[tokens]]

    def expect(self, *probed: np.ndarray) -> list[np.ndarray]:
        x, gates, w_in, w_out, dy = probed[:5]
        y, dx, _, _ = _swiglu_step(x, w_in, w_out, dy)
        of_token = [gates @ y[:, 0], gates @ dx[:, 0]]
        x, gates, w_in, w_out, dy = probed[5:]
        return of_token + Mlp(self.workload).expect(x, w_in, w_out, gates[:, None] * dy)[2:]

    def sample(self, result: Any) -> list[Any]:
        (y, dx, _, dw_in, dw_out), (token, _) = result, self._token()
        return [y[token], dx[token], *Mlp(self.workload).sample_of_weights(dw_in, dw_out)]


class TunedLayer(RoutedLayer):
    """`RoutedLayer` with frozen weights, so only the token's `y` and `dx` are checked."""

    job = "frozen moe_layer"

    def expect(self, *probed: np.ndarray) -> list[np.ndarray]:
        return super().expect(*probed)[:2]

    def sample(self, result: Any) -> list[Any]:
        return [array[self._token()[0]] for array in result[:2]]


class ServedLayers(Problem):
    """Each layer's `y` from `(x, gates, w_in, w_out)` and any biases. `x` has every layer's tokens.

    The last layer's first and last token are checked. Their reference is computed on the device,
    since their experts take gigabytes.
    """

    workload: Serving
    job = "served layers"

    def shapes(self) -> list[Shape]:
        w = self.workload
        weights = [(w.groups, w.k, 2 * w.n), (w.groups, w.n, w.k)]
        biases = [(w.groups, 2 * w.n), (w.groups, w.k)] if w.clamped else []
        return [(w.layers * w.tokens, w.k), (w.tokens, w.top_k), *weights, *biases]

    def routing(self) -> np.ndarray:
        return expert_ids(self.workload)

    def repeats(self) -> int:
        return self.workload.layers

    def probe(self, *inputs: jax.Array) -> list[jax.Array]:
        x, gates, w_in, w_out, *biases = inputs
        tokens = _spread(self.workload.tokens, 2)
        rows = x[tokens - self.workload.tokens, None].astype(jnp.float32)
        ids, gates = self._choices(tokens, rows, gates)

        def project(rows: jax.Array, w: jax.Array, bias: list[jax.Array]) -> jax.Array:
            return (rows[..., None] * w[ids]).sum(axis=-2) + sum(b[ids] for b in bias)

        gate, up = jnp.split(project(rows, w_in, biases[:1]), 2, axis=-1)
        slope = 1.0
        if self.workload.clamped:
            gate, up, slope = jnp.minimum(gate, 7), jnp.clip(up, -7, 7) + 1, 1.702
        y = project(gate * jax.nn.sigmoid(slope * gate) * up, w_out, biases[1:])
        return [(y * gates[..., None]).sum(axis=1)]

    def _choices(self, tokens: np.ndarray, rows: jax.Array, gates: jax.Array) -> tuple[Any, Any]:
        """The ids and gates of these tokens of the last layer."""
        ids = self.routing()[-1, tokens]
        return ids, gates[tokens] * (ids >= 0)

    def expect(self, *probed: np.ndarray) -> list[np.ndarray]:
        return list(probed)

    def sample(self, result: Any) -> list[Any]:
        return [result[-1][_spread(self.workload.tokens, 2)]]


class ServedBlocks(ServedLayers):
    """`ServedLayers` with each layer's router in place of the gates. The ids give only a shape."""

    job = "served blocks"

    def shapes(self) -> list[Shape]:
        w, (x, _, *weights) = self.workload, super().shapes()
        return [x, (w.layers, w.k, w.groups), *weights]

    def _choices(self, tokens: np.ndarray, rows: jax.Array, routers: jax.Array) -> tuple[Any, Any]:
        logits, ids = jax.lax.top_k((rows.mT * routers[-1]).sum(axis=1), self.workload.top_k)
        return ids, jax.nn.softmax(logits)


def worst_error(samples: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The largest relative error of a vector along the last axis, so that one bad row shows."""
    errors = [
        np.linalg.norm(got - want, axis=-1) / (np.linalg.norm(want, axis=-1) + 1e-30)
        for got, want in zip(samples, expected, strict=True)
    ]
    return float(np.max([np.max(error) for error in errors]))


def _spread(length: int, count: int) -> np.ndarray:
    """`count` even steps from the first index to the last."""
    return np.linspace(0, length - 1, count).round().astype(np.int64)


@functools.partial(jax.jit, static_argnums=0)  # traced once for all problems
def _normal(shape: Shape, seed: jax.Array) -> jax.Array:
    """Normal values from a hash of their position, which compiles faster than `jax.random`.

    A stack of weights is scaled to keep the variance of what it multiplies.
    """
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32) + seed * np.uint32(0x9E3779B9)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F):
        bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
    uniform = ((bits >> 9).astype(jnp.float32) + 0.5) / 2**22 - 1
    variance = 1 / shape[1] if len(shape) == 3 else 1
    values = jax.lax.erf_inv(uniform) * math.sqrt(2 * variance)
    return values.astype(jnp.bfloat16).reshape(shape)


def _sigmoid(z: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-z))


def _swiglu_step(
    x: np.ndarray, w_in: np.ndarray, w_out: np.ndarray, dy: np.ndarray
) -> tuple[np.ndarray, ...]:
    gate, up = np.split(x @ w_in, 2, axis=-1)
    s = _sigmoid(gate)
    hidden, dhidden = gate * s * up, dy @ w_out.mT
    dpre = np.concatenate([dhidden * up * s * (1 + gate * (1 - s)), dhidden * gate * s], axis=-1)
    return hidden @ w_out, dpre @ w_in.mT, x.mT @ dpre, hidden.mT @ dy
