"""A Flax NNX module of a router and its experts. Only this package imports Flax."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jax_sgmm._src.api.quantization import quantize_weights
from jax_sgmm._src.api.router import RouteOptions, balance, route, route_with
from jax_sgmm._src.api.types import LayerActivation, MlpQuantizedWeights
from jax_sgmm._src.container import Quantized
from jax_sgmm._src.core import checks, collectives
from jax_sgmm._src.core.groups import Integers
from jax_sgmm._src.core.parallel import Parallel, named_axes
from jax_sgmm._src.core.recipes import Recipe, RecipeLike, optional_formats
from jax_sgmm._src.core.router import Scoring, with_shared_choices
from jax_sgmm.interop.experts import Experts, weights_of
from jax_sgmm.interop.loading.block import BlockWeights, load_block
from jax_sgmm.interop.loading.files import Source
from jax_sgmm.nnx._adapter import draw_adapters
from jax_sgmm.nnx._joined import join_shared
from jax_sgmm.nnx._loaded import Loaded, check_loaded
from jax_sgmm.nnx._parameters import Placement, placement_of
from jax_sgmm.nnx._results import Load, Routing, checked_routing
from jax_sgmm.nnx._stack import ExpertStack, is_gated, with_biases

__all__ = ["MoE"]

_LECUN_NORMAL = nnx.initializers.lecun_normal(batch_axis=0)


class MoE(nnx.Module):
    """A router and its experts, and optionally a shared expert that takes every token.

    `scoring`, `groups`, `top_groups`, `group_best`, `normalize` and `scale` are those of `route`,
    and `activation`, `recipe` and `parallel` those of `moe_layer`.

    Args:
        features: H, the length of a token.
        width: I, the length of an expert's hidden row.
        experts: How many routed experts there are.
        k: How many of them each token takes.
        shared_width: The width of the shared expert, or 0 for none.
        shared_gate: Whether the sigmoid of a trained projection of each token multiplies the
            shared expert's result, as in Qwen3.5.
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
        shared_gate: bool = False,
        use_bias: bool = False,
        router_bias: bool = False,
        score_bias: bool = False,
        scoring: Scoring = "softmax",
        groups: int | None = None,
        top_groups: int | None = None,
        group_best: int = 2,
        normalize: bool | None = None,
        scale: float = 1.0,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _LECUN_NORMAL,
        rngs: nnx.Rngs,
        _loaded: Loaded | None = None,
    ):
        optional_formats(recipe)
        placement = placement_of(parallel)
        everywhere = parallel and dataclasses.replace(parallel, experts=())
        use_bias = checks.as_flag("use_bias", use_bias)
        router_bias = checks.as_flag("router_bias", router_bias)
        score_bias = checks.as_flag("score_bias", score_bias)
        shared_gate = checks.as_flag("shared_gate", shared_gate)
        stored = checks.as_dtype("param_dtype", param_dtype, checks.FLOATS_AND_DOUBLE)

        def draw_experts(count: int, width: int, placement: Placement) -> Experts:
            def draw(name: str, *shape: int) -> jax.Array:
                return placement.draw(name, kernel_init, rngs.params(), (count, *shape), stored)

            first = draw("w_in", features, width)
            w_in = (first, draw("w_in", features, width)) if is_gated(activation, width) else first
            return Experts(w_in, draw("w_out", width, features), None, None, activation, recipe)

        def parameter(value: ArrayLike) -> nnx.Param:
            return nnx.Param(jnp.asarray(value, cast_to))

        def projection(value: ArrayLike | None, outputs: int) -> nnx.Param:
            if value is None:
                value = kernel_init(rngs.params(), (1, features, outputs), stored)[0]
            return parameter(value)

        given, cast_to = _loaded or (BlockWeights(draw_experts(experts, width, placement)), stored)
        self.router = projection(given.router, experts)
        logit_bias = jnp.zeros(experts, stored) if given.router_bias is None else given.router_bias
        self.router_bias = nnx.data(parameter(logit_bias) if router_bias else None)
        bias = jnp.zeros(experts) if given.score_bias is None else given.score_bias
        self.score_bias = nnx.data(
            nnx.Variable(jnp.asarray(bias, jnp.float32)) if score_bias else None
        )

        routed, shared = given.experts, given.shared
        if shared_width:
            shared = draw_experts(1, shared_width, placement_of(everywhere))
        if shared_gate and shared is None:
            raise ValueError("shared_gate is True, but there is no shared expert; leave it out")
        self.shared_gate = nnx.data(projection(given.shared_gate, 1) if shared_gate else None)
        if use_bias:
            routed, shared = with_biases(routed, stored), shared and with_biases(shared, stored)
        if given.shared and shared and parallel is None and (joined := join_shared(routed, shared)):
            routed, shared = joined, None
        # The ids, after those of the routed experts, of a shared expert's slices in their stack.
        self.shared_slices = range(experts, routed.count)
        self.experts = ExpertStack(routed, parallel, dtype, cast_to)
        self.shared = nnx.data(shared and ExpertStack(shared, everywhere, dtype, cast_to))

        self.k, self.scoring, self.groups, self.top_groups = k, scoring, groups, top_groups
        self.group_best, self.normalize, self.scale = group_best, normalize, scale
        # This refuses bad routing options now, and not in the first call.
        options = {name: getattr(self, name) for name in RouteOptions._fields}
        jax.eval_shape(lambda: route(jnp.zeros((1, experts)), k, **options))

    @classmethod
    def from_experts(
        cls,
        experts: Experts,
        k: int,
        *,
        router: ArrayLike | None = None,
        shared: Experts | None = None,
        **options: Any,
    ) -> "MoE":
        """The module around loaded experts, whose activation and recipe are the defaults.

        `Quantized` weights become variables that no optimizer sees, and arrays become parameters.
        The factors of a `LoRA` become `nnx.LoRAParam`s.

        Args:
            router: The router's weight `[H, E]`.
            shared: A shared expert of any width, as an `Experts` of one member.
            options: The keywords of `MoE`. With `param_dtype` the given arrays are cast, and
                without it they keep their dtypes. `use_bias=True` adds biases of zero where the
                experts have none. Only with `rngs` is any weight drawn.
        """
        return cls._from_weights(BlockWeights(experts, router, shared), k=k, **options)

    @classmethod
    def from_pretrained(
        cls,
        folder: Source,
        layer: int,
        *,
        recipe: RecipeLike = None,
        prefix: str | None = None,
        **options: Any,
    ) -> "MoE":
        """One layer's whole block from a Hugging Face model: router, experts and shared expert.

        `folder`, `layer`, `recipe` and `prefix` are those of `interop.load_experts`.

        Args:
            options: Those of `from_experts`, and `k`. They win over the model's own. With
                `parallel`, each process reads only its own experts.
        """
        optional_formats(recipe)
        weights, options = load_block(
            folder,
            layer,
            recipe=recipe,
            prefix=prefix,
            sharding=placement_of(options.get("parallel")).sharding_of_experts(),
            activation=options.get("activation"),
            options=options,
        )
        return cls._from_weights(weights, **options)

    @classmethod
    def _from_weights(cls, weights: BlockWeights, /, **options: Any) -> "MoE":
        loaded, defaults = check_loaded(weights, options)
        count, width, features = loaded.weights.experts.w_out.shape
        options = {**defaults, **options}
        return cls(features, width, count, _loaded=loaded, **options)

    def add_adapters(
        self,
        rank: int,
        *,
        rngs: nnx.Rngs,
        alpha: float | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        """Give each weight of the routed experts an adapter, whose factors are `nnx.LoRAParam`s.

        The weight becomes `base + alpha / rank * a @ b`. `b` starts at zero, and `alpha` is by
        default `rank`.
        """
        if self.experts.adapters:
            raise ValueError("the experts have adapters already; train those, or load them without")
        shapes = {name: w.shape for name, w in weights_of(jax.eval_shape(self.to_experts)).items()}
        placement = placement_of(self.experts.parallel)
        self.experts.set_adapters(draw_adapters(shapes, rank, alpha, param_dtype, placement, rngs))

    def to_experts(self) -> Experts:
        """The routed experts in their stored dtypes, with any adapters as `LoRA` weights."""
        arrays = self.experts.arrays(cast=False)
        if self.shared_slices:
            arrays = jax.tree.map(lambda leaf: leaf[: self.shared_slices.start], arrays)
        return self.experts.as_experts(arrays)

    def quantize_weights(self) -> MlpQuantizedWeights:
        """The routed experts' `w_quantized`, for the microbatches of one step."""
        arrays, recipe = self.experts.arrays(), self.experts.recipe or Recipe(None)
        weights = arrays["w_in"], arrays["w_out"]
        frozen = [isinstance(w[0] if isinstance(w, tuple) else w, Quantized) for w in weights]
        return [
            None if f else quantize_weights(w, recipe) for w, f in zip(weights, frozen, strict=True)
        ]

    def route(
        self,
        x: ArrayLike,
        *,
        expert_ids: ArrayLike | Integers | None = None,
        mask: ArrayLike | Integers | None = None,
    ) -> Routing:
        """A named `(logits, expert_ids, gates)` for tokens `[..., H]`. See `jax_sgmm.route`."""
        return self._route(self._tokens(x), expert_ids, mask)

    def __call__(
        self,
        x: ArrayLike,
        *,
        routing: Routing | None = None,
        w_quantized: MlpQuantizedWeights | None = None,
    ) -> tuple[jax.Array, Load]:
        """The result for tokens `[..., H]`, and a named pair `(balance_loss, counts)`.

        Args:
            routing: What `route` gave for these tokens. By default they are routed here.
        """
        tokens = self._tokens(x)
        # The router's kernel can add the shared expert's choices, unless they have a gate.
        added = len(self.shared_slices) if routing is None and self.shared_gate is None else 0
        if routing is None:
            logits, ids, gates = self._route(tokens, shared=added)
        else:
            logits, ids, gates = checked_routing(routing, tokens, self.router.shape[1])
        token_axes = named_axes(self.experts.parallel or Parallel())["tokens"]
        manual_axes = tuple(filter(collectives.is_bound, token_axes))
        load = Load(*balance(logits, ids[..., : ids.shape[-1] - added], self.scoring, manual_axes))

        shared_gates = jnp.ones_like(gates[..., :1])
        if self.shared_gate is not None:
            logit = jnp.matmul(tokens, self.shared_gate[...], preferred_element_type=jnp.float32)
            shared_gates = jax.nn.sigmoid(logit).astype(gates.dtype)
        if self.shared_slices and not added:
            ids, gates = with_shared_choices(ids, gates, shared_gates, self.shared_slices)
        tokens = tokens if self.experts.dtype is None else tokens.astype(self.experts.dtype)
        y = self.experts(tokens, ids, gates, w_quantized=w_quantized)
        if self.shared is not None:
            y += self.shared(tokens, jnp.zeros_like(ids[..., :1]), shared_gates)
        return y, load

    def _route(
        self,
        tokens: jax.Array,
        expert_ids: ArrayLike | Integers | None = None,
        mask: ArrayLike | Integers | None = None,
        shared: int = 0,
    ) -> Routing:
        logits = jnp.matmul(tokens, self.router[...], preferred_element_type=jnp.float32)
        if self.router_bias is not None:
            logits += jax.lax.broadcast_to_rank(self.router_bias[...], logits.ndim)
        options = RouteOptions(*(getattr(self, name) for name in RouteOptions._fields))
        choice = route_with(logits, self.k, options, self.score_bias, expert_ids, mask, shared)
        return Routing(logits, *choice)

    def _tokens(self, x: ArrayLike) -> jax.Array:
        tokens = jnp.asarray(checks.typed_array("x", x, checks.FLOATS_AND_DOUBLE))
        checks.check_shape("x", tokens.shape, (*tokens.shape[:-1], len(self.router)), "as [..., H]")
        return tokens
