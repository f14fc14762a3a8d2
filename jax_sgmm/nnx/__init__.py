"""A Flax NNX module of a router and its experts. Only this package imports Flax."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jax_sgmm._src.api.quantization import quantize_weights
from jax_sgmm._src.api.router import balance, route
from jax_sgmm._src.api.types import LayerActivation, MlpQuantizedWeights
from jax_sgmm._src.container import Quantized
from jax_sgmm._src.core import checks, collectives
from jax_sgmm._src.core.activations import find_activation
from jax_sgmm._src.core.parallel import Parallel, named_axes
from jax_sgmm._src.core.recipes import Recipe, RecipeLike, optional_formats
from jax_sgmm._src.core.router import Scoring
from jax_sgmm.interop.experts import Experts, Stack
from jax_sgmm.nnx._loaded import Loaded, check_loaded
from jax_sgmm.nnx._parameters import SPLIT_BY, Placement

__all__ = ["MoE"]

_LECUN_NORMAL = nnx.initializers.lecun_normal(batch_axis=0)


class Load(NamedTuple):
    """How evenly one call used the experts."""

    balance_loss: jax.Array
    counts: jax.Array  # int32 [E]


class _Stack(nnx.Module):
    """Experts as variables. The attributes' names are keys in stored checkpoints."""

    def __init__(
        self,
        experts: Experts,
        parallel: Parallel | None,
        dtype: DTypeLike | None,
        param_dtype: np.dtype | None,
    ):
        placement = Placement(parallel or Parallel())

        def variable(name: str, value: Stack | tuple[Stack, ...]) -> nnx.Variable | nnx.List:
            if isinstance(value, tuple):
                return nnx.List([variable(name, half) for half in value])
            return placement.variable(name, value, param_dtype)

        for name in SPLIT_BY:
            value = getattr(experts, name)
            setattr(self, name, nnx.data(None if value is None else variable(name, value)))
        self.activation, self.recipe = experts.activation, experts.recipe
        self.gates_on_input = experts.gates_on_input
        self.parallel, self.dtype = parallel, dtype

    def arrays(self) -> dict[str, Any]:
        """The weights and biases by name, in the dtype of the computation."""

        def cast(variable: nnx.Variable | nnx.List | None) -> Stack | tuple | None:
            if isinstance(variable, nnx.List):
                return tuple(map(cast, variable))
            value = checks.unwrap(variable)
            if self.dtype is None or value is None or isinstance(value, Quantized):
                return value
            return value.astype(self.dtype)

        return {name: cast(getattr(self, name)) for name in SPLIT_BY}

    def __call__(
        self,
        x: jax.Array,
        ids: jax.Array,
        gates: jax.Array,
        w_quantized: MlpQuantizedWeights | None = None,
    ) -> jax.Array:
        experts = Experts(
            **self.arrays(),
            activation=self.activation,
            recipe=self.recipe,
            gates_on_input=self.gates_on_input,
        )
        return experts(x, ids, gates, parallel=self.parallel, w_quantized=w_quantized)


class MoE(nnx.Module):
    """A router and its experts, and optionally a shared expert that takes every token.

    `scoring`, `groups`, `top_groups`, `normalize` and `scale` are those of `route`, and
    `activation`, `recipe` and `parallel` those of `moe_layer`.

    Args:
        features: H, the length of a token.
        width: I, the length of an expert's hidden row.
        experts: How many routed experts there are.
        k: How many of them each token takes.
        shared_width: The width of the shared expert, or 0 for none.
        use_bias: Whether the experts have biases.
        router_bias: Whether the logits have a trained bias, as in gpt-oss.
        score_bias: Whether there is a `score_bias` for the choice alone, as in DeepSeek-V3. It is
            no parameter: update it from the counts.
        parallel: Also shards the experts' variables, and gives them their sharding metadata.
        dtype: The experts compute in it. None uses tokens and weights as they are.
        param_dtype: The parameters are stored in it.
        kernel_init: Draws the router as `[1, H, E]`, and each expert's matrices as `[1, K, N]`.

    Example:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_sgmm.nnx import MoE
        >>> y, load = MoE(16, 8, experts=4, k=2, rngs=nnx.Rngs(0))(jnp.ones((3, 5, 16)))
        >>> y.shape, int(load.counts.sum())
        ((3, 5, 16), 30)
    """

    def __init__(
        self,
        features: int,
        width: int,
        experts: int,
        k: int,
        *,
        activation: LayerActivation | None = "swiglu",
        recipe: RecipeLike = "blockwise",
        parallel: Parallel | None = None,
        shared_width: int = 0,
        use_bias: bool = False,
        router_bias: bool = False,
        score_bias: bool = False,
        scoring: Scoring = "softmax",
        groups: int | None = None,
        top_groups: int | None = None,
        normalize: bool | None = None,
        scale: float = 1.0,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _LECUN_NORMAL,
        rngs: nnx.Rngs,
        _loaded: Loaded | None = None,
    ):
        optional_formats(recipe)
        if not isinstance(parallel, Parallel | None):
            raise TypeError(f"parallel must be a jax_sgmm.Parallel or None, but was {parallel!r}")
        use_bias = checks.as_flag("use_bias", use_bias)
        router_bias = checks.as_flag("router_bias", router_bias)
        score_bias = checks.as_flag("score_bias", score_bias)
        stored = checks.as_dtype("param_dtype", param_dtype, checks.FLOATS_AND_DOUBLE)

        def draw_experts(count: int, width: int, parallel: Parallel | None) -> Experts:
            def draw(name: str, *shape: int) -> jax.Array:
                placement = Placement(parallel or Parallel())
                return placement.draw(name, kernel_init, rngs.params(), (count, *shape), stored)

            first = draw("w_in", features, width)
            w_in = (first, draw("w_in", features, width)) if _is_gated(activation, width) else first
            return Experts(w_in, draw("w_out", width, features))

        def stack(given: Experts, parallel: Parallel | None, cast_to: np.dtype | None) -> _Stack:
            given = _with_biases(given, stored) if use_bias else given
            given = dataclasses.replace(given, activation=activation, recipe=recipe)
            return _Stack(given, parallel, dtype, cast_to)

        routed, router, cast_to = _loaded or (draw_experts(experts, width, parallel), None, stored)
        self.experts = stack(routed, parallel, cast_to)
        if router is None:
            router = kernel_init(rngs.params(), (1, features, experts), stored)[0]
        self.router = nnx.Param(router if cast_to is None else router.astype(cast_to))
        self.router_bias = nnx.data(nnx.Param(jnp.zeros(experts, stored)) if router_bias else None)
        self.score_bias = nnx.data(
            nnx.Variable(jnp.zeros(experts, jnp.float32)) if score_bias else None
        )
        shared = None
        if shared_width:
            everywhere = parallel and dataclasses.replace(parallel, experts=())
            shared = stack(draw_experts(1, shared_width, everywhere), everywhere, stored)
        self.shared = nnx.data(shared)
        self.k, self.scoring, self.groups, self.top_groups = k, scoring, groups, top_groups
        self.normalize, self.scale = normalize, scale
        # This refuses bad routing options now, and not in the first call.
        jax.eval_shape(self._route, jax.ShapeDtypeStruct((1, experts), jnp.float32))

    def _route(self, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        names = ("scoring", "groups", "top_groups", "normalize", "scale")
        return route(logits, self.k, bias=self.score_bias, **{n: getattr(self, n) for n in names})

    @classmethod
    def from_experts(
        cls, experts: Experts, k: int, *, router: ArrayLike | None = None, **options: Any
    ) -> "MoE":
        """The module around loaded experts, whose activation and recipe are the defaults.

        `Quantized` weights become variables that no optimizer sees, and arrays become parameters.

        Args:
            router: The router's weight `[H, E]`.
            options: The keywords of `MoE`. With `param_dtype` the given arrays are cast, and
                without it they keep their dtypes. `use_bias=True` adds biases of zero where the
                experts have none. Only with `rngs` is a router or a shared expert drawn.
        """
        loaded = check_loaded(experts, router, options)
        count, width, features = loaded.experts.w_out.shape
        defaults = {"activation": experts.activation, "recipe": experts.recipe, "rngs": None}
        options = {**defaults, **options}
        return cls(features, width, count, k, _loaded=loaded, **options)

    def quantize_weights(self) -> MlpQuantizedWeights:
        """The routed experts' `w_quantized`, for the microbatches of one step."""
        arrays, recipe = self.experts.arrays(), self.experts.recipe or Recipe(None)
        weights = arrays["w_in"], arrays["w_out"]
        frozen = [isinstance(w[0] if isinstance(w, tuple) else w, Quantized) for w in weights]
        return [
            None if f else quantize_weights(w, recipe) for w, f in zip(weights, frozen, strict=True)
        ]

    def __call__(
        self, x: ArrayLike, *, w_quantized: MlpQuantizedWeights | None = None
    ) -> tuple[jax.Array, Load]:
        """The result for tokens `[..., H]`, and a named pair `(balance_loss, counts)`."""
        tokens = jnp.asarray(checks.typed_array("x", x, checks.FLOATS_AND_DOUBLE))
        checks.check_shape("x", tokens.shape, (*tokens.shape[:-1], len(self.router)), "as [..., H]")
        logits = jnp.matmul(tokens, self.router[...], preferred_element_type=jnp.float32)
        if self.router_bias is not None:
            logits += jax.lax.broadcast_to_rank(self.router_bias[...], logits.ndim)
        ids, gates = self._route(logits)
        tokens = tokens if self.experts.dtype is None else tokens.astype(self.experts.dtype)
        y = self.experts(tokens, ids, gates, w_quantized=w_quantized)
        if self.shared is not None:
            y += self.shared(tokens, jnp.zeros_like(ids[..., :1]), jnp.ones_like(gates[..., :1]))
        token_axes = named_axes(self.experts.parallel or Parallel())["tokens"]
        manual_axes = tuple(filter(collectives.is_bound, token_axes))
        return y, Load(*balance(logits, ids, self.scoring, manual_axes))


def _with_biases(experts: Experts, dtype: np.dtype) -> Experts:
    """`experts`, with zeros for the biases that they lack."""

    def zeros(weight: Stack) -> jax.Array:
        return jnp.zeros((weight.shape[0], weight.shape[2]), dtype)

    w_in, b_in, b_out = experts.w_in, experts.b_in, experts.b_out
    if b_in is None:
        b_in = (zeros(w_in[0]), zeros(w_in[1])) if isinstance(w_in, tuple) else zeros(w_in)
    if b_out is None:
        b_out = zeros(experts.w_out)
    return dataclasses.replace(experts, b_in=b_in, b_out=b_out)


def _is_gated(activation: LayerActivation | None, width: int) -> bool:
    """Whether the activation halves its rows."""
    if not callable(activation):
        return bool((named := find_activation(activation)) and named.gated)
    rows = jax.ShapeDtypeStruct((1, 2 * width), jnp.float32)
    return bool(jax.eval_shape(activation, rows).shape[1] == width)
