"""A Flax NNX module of a router and its experts. Only this module imports Flax."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_sgmm._src.api.quantization import quantize_weights
from jax_sgmm._src.api.router import Scoring, balance, route
from jax_sgmm._src.api.types import LayerActivation, MlpQuantizedWeights
from jax_sgmm._src.container import Quantized
from jax_sgmm._src.core import checks, collectives
from jax_sgmm._src.core.activations import find_activation
from jax_sgmm._src.core.parallel import Parallel, named_axes
from jax_sgmm._src.core.recipes import Recipe, RecipeLike, optional_formats
from jax_sgmm.interop.experts import Experts

__all__ = ["MoE"]

_LECUN_NORMAL = nnx.initializers.lecun_normal(batch_axis=0)


class Load(NamedTuple):
    """How evenly one call used the experts."""

    balance_loss: jax.Array
    counts: jax.Array  # int32 [E]


def _variable(value: Any, axes: tuple[Any, ...], parallel: Parallel | None) -> Any:
    """A parameter with the sharding of `axes`. A `Quantized` is none, so no optimizer sees it."""
    if value is None:
        return None
    if isinstance(value, tuple):
        return nnx.List([_variable(half, axes, parallel) for half in value])
    if isinstance(value, Quantized):
        return nnx.Variable(value)
    if parallel is None or not any(axes):
        return nnx.Param(value)
    names = tuple(entry[0] if len(entry) == 1 else entry or None for entry in axes)
    mesh: Any = parallel.mesh
    if mesh is None and jax.sharding.get_abstract_mesh().empty:
        raise ValueError(
            "parallel needs a mesh here; use jax.set_mesh(mesh), or Parallel(mesh=mesh)"
        )
    return nnx.Param(nnx.with_partitioning(lambda: value, names, mesh)())


class _Stack(nnx.Module):
    """Experts as variables."""

    def __init__(self, experts: Experts, parallel: Parallel | None, dtype: DTypeLike | None):
        named = named_axes(parallel or Parallel())
        g, i, h = named["experts"], named["width"], named["fsdp"]
        self.w_in = nnx.data(_variable(experts.w_in, (g, h, i), parallel))
        self.w_out = nnx.data(_variable(experts.w_out, (g, i, h), parallel))
        self.b_in = nnx.data(_variable(experts.b_in, (g, i), parallel))
        self.b_out = nnx.data(_variable(experts.b_out, (g, ()), parallel))
        self.activation, self.recipe = experts.activation, experts.recipe
        self.parallel, self.dtype = parallel, dtype

    def arrays(self) -> dict[str, Any]:
        """The weights and biases by name, in the dtype of the computation."""

        def cast(variable: Any) -> Any:
            if isinstance(variable, nnx.List):
                return tuple(map(cast, variable))
            value = checks.unwrap(variable)
            is_cast = self.dtype is not None and isinstance(value, jax.Array)
            return value.astype(self.dtype) if is_cast else value

        return {name: cast(getattr(self, name)) for name in ("w_in", "w_out", "b_in", "b_out")}

    def __call__(self, x: jax.Array, ids: jax.Array, gates: jax.Array, **options: Any) -> jax.Array:
        experts = Experts(**self.arrays(), activation=self.activation, recipe=self.recipe)
        return experts(x, ids, gates, parallel=self.parallel, **options)


class MoE(nnx.Module):
    """A router and its experts, and optionally a shared expert that takes every token.

    `scoring`, `groups`, `top_groups`, `normalize` and `scale` are those of `route`, and
    `activation`, `recipe` and `parallel` those of `moe_layer`.

    Args:
        features: H, the length of a token.
        width: I, that of an expert's hidden row.
        experts: How many there are.
        k: How many of them each token takes.
        shared_width: That of the shared expert, or 0 for none.
        use_bias: Whether the experts have biases.
        router_bias: Whether the logits have a trained bias, as in gpt-oss.
        score_bias: Whether there is a `score_bias` for the choice alone, as in DeepSeek-V3. It is
            no parameter: update it from the counts.
        parallel: It also gives the parameters their sharding metadata.
        dtype: To which tokens and weights are cast, or None to use them as they are.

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
        normalize: bool = True,
        scale: float = 1.0,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Callable[..., jax.Array] = _LECUN_NORMAL,
        rngs: nnx.Rngs,
        _loaded: Experts | None = None,
    ):
        optional_formats(recipe)

        def drawn(*shape: int) -> jax.Array:
            return kernel_init(rngs.params(), shape, param_dtype)

        def new_experts(count: int, width: int) -> Experts:
            def inner(make: Callable[[], Any]) -> Any:
                return (make(), make()) if _is_gated(activation, width) else make()

            w_in, w_out = (
                inner(lambda: drawn(count, features, width)),
                drawn(count, width, features),
            )
            b_in = inner(lambda: jnp.zeros((count, width), param_dtype)) if use_bias else None
            b_out = jnp.zeros((count, features), param_dtype) if use_bias else None
            return Experts(w_in, w_out, b_in, b_out, activation, recipe)

        routed = _loaded or new_experts(experts, width)
        routed = dataclasses.replace(routed, activation=activation, recipe=recipe)
        count, shared = routed.count, None
        self.router = nnx.Param(drawn(1, features, count)[0])
        self.router_bias = nnx.data(
            nnx.Param(jnp.zeros(count, param_dtype)) if router_bias else None
        )
        self.score_bias = nnx.data(
            nnx.Variable(jnp.zeros(count, "float32")) if score_bias else None
        )
        self.experts = _Stack(routed, parallel, dtype)
        if shared_width:
            everywhere = parallel and dataclasses.replace(parallel, experts=())
            shared = _Stack(new_experts(1, shared_width), everywhere, dtype)
        self.shared = nnx.data(shared)
        self.k, self.scoring, self.groups, self.top_groups = k, scoring, groups, top_groups
        self.normalize, self.scale = normalize, scale
        jax.eval_shape(self._route, jax.ShapeDtypeStruct((1, count), jnp.float32))

    def _route(self, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        names = ("scoring", "groups", "top_groups", "normalize", "scale")
        return route(logits, self.k, bias=self.score_bias, **{n: getattr(self, n) for n in names})

    @classmethod
    def from_experts(
        cls, experts: Experts, k: int, *, router: ArrayLike | None = None, **options: Any
    ) -> "MoE":
        """The module around loaded experts, whose activation and recipe are the defaults.

        Args:
            router: The router's weight `[H, E]`. Without it, `rngs` draws one.
        """
        _, width, features = experts.w_out.shape
        defaults: dict[str, Any] = {"activation": experts.activation, "recipe": experts.recipe}
        defaults |= {} if router is None else {"rngs": nnx.Rngs(0)}
        module = cls(features, width, experts.count, k, _loaded=experts, **(defaults | options))
        if router is not None:
            weight = checks.typed_array("router", router, checks.FLOATS)
            checks.check_shape("router", weight.shape, (features, experts.count), "as [H, E]")
            module.router = nnx.Param(jnp.asarray(weight))
        return module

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
        axes = named_axes(self.experts.parallel or Parallel())["tokens"]
        return y, Load(
            *balance(logits, ids, self.scoring, tuple(filter(collectives.is_bound, axes)))
        )


def _is_gated(activation: Any, width: int) -> bool:
    """Whether the activation halves its rows."""
    if not callable(activation):
        return bool((named := find_activation(activation)) and named.gated)
    rows = jax.ShapeDtypeStruct((1, 2 * width), jnp.float32)
    return bool(jax.eval_shape(activation, rows).shape[1] == width)
