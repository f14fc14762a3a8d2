"""`route` and `balance_loss`, against the routers of public models written out token by token."""

import jax
import numpy as np
import pytest
from checks import assert_equal, assert_within
from jax.sharding import PartitionSpec as P
from oracle import BF16, F32, F64
from routers import MODELS, SCORES, best, reference_balance, sigmoid, softmax
from sharded import assert_trees_close, make_mesh, run_sharded

from jax_sgmm import balance_loss, route

EXPERTS = 16


@pytest.mark.parametrize("model", MODELS)
def test_each_model(platform, rng, model):
    options, reference = MODELS[model]
    logits, bias = rng.normal(0, 2, (3, 20, EXPERTS)).astype(F32), rng.normal(0, 0.3, EXPERTS)
    options = options | ({"bias": bias} if "DeepSeek" in model else {})
    ids, gates = platform.run(lambda logits: route(logits, 4, **options), logits)
    assert (ids.dtype, gates.dtype) == (np.int32, F32)
    for at in np.ndindex(3, 20):
        expected = reference(logits[at].astype(F64), bias, 4)
        assert_equal(ids[at], list(expected))
        assert_within(gates[at], np.array(list(expected.values())), 1e-5)


def test_gradients_reach_the_logits_alone(platform, rng):
    logits, bias = (
        rng.normal(size=(5, EXPERTS)).astype(F32),
        rng.normal(0, 0.3, EXPERTS).astype(F32),
    )
    (options, reference), weights = MODELS["DeepSeek-V3"], np.arange(1.0, 5.0, dtype=F32)

    def loss(logits, bias):
        return (route(logits, 4, bias=bias, **options)[1] * weights).sum()

    def exact(logits):
        return sum(np.dot(list(reference(row, bias, 4).values()), weights) for row in logits)

    (dlogits, dbias), step = (
        platform.run(jax.grad(loss, (0, 1)), logits, bias),
        rng.normal(size=logits.shape),
    )
    slope = (exact(logits + 1e-7 * step) - exact(logits - 1e-7 * step)) / 2e-7
    assert (dlogits * step).sum() == pytest.approx(slope, 1e-4)
    assert_equal(dbias, 0)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_scores_that_underflow_still_normalize(platform, scoring):
    logits, bias = np.array([[0, -200, -201, -np.inf]], BF16), [0, 9, 8, 0]
    ids, gates = platform.run(lambda x: route(x, 2, bias=bias, scoring=scoring), logits)
    assert_equal(ids, [[1, 2]])
    assert_within(gates, np.array([[np.e, 1]]) / (np.e + 1), 1e-5)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_a_lone_gate_is_its_score_and_has_a_gradient(cpu, rng, scoring):
    logits = rng.normal(size=EXPERTS).astype(F32)
    score = {"softmax": softmax, "sigmoid": sigmoid}[scoring](logits.astype(F64)).max()
    gate, slope = cpu.run(jax.value_and_grad(lambda x: route(x, 1, scoring=scoring)[1][0]), logits)
    assert gate == pytest.approx(score, 1e-5)
    assert slope[logits.argmax()] == pytest.approx(score * (1 - score), 1e-4)
    assert cpu.run(lambda x: route(x, 1, scoring=scoring, normalize=True)[1], logits) == 1


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("options", [{}, {"normalize": False}, {"groups": 2, "top_groups": 1}])
def test_masked_experts_have_gates_of_zero(platform, scoring, options):
    def loss(logits):
        ids, gates = route(logits, 2, bias=[9, 8, 0, 0], scoring=scoring, **options)
        return gates[:, 0].sum() + balance_loss(logits, ids, scoring=scoring), (ids, gates)

    off = -np.inf
    logits = np.array([[off, off, 1, 2], [off] * 4, [np.inf, off, off, off]], F32)
    (total, (ids, gates)), gradient = platform.run(jax.value_and_grad(loss, has_aux=True), logits)
    assert_equal(ids, [[0, 1]] * 3)
    assert_equal(gates, [[0, 0], [0, 0], [1, 0]])
    # The second token is left out, and the third has its whole score on half of the choices.
    assert total == pytest.approx(1 + 4 * 0.5 * 0.5)
    assert np.isfinite(gradient).all() and not gradient[1].any()


@pytest.mark.parametrize("normalize", [False, True])
def test_sqrtsoftplus_has_its_gradient_at_any_logit(platform, normalize):
    def first_gates(logits):
        gates = route(logits, 2, scoring="sqrtsoftplus", normalize=normalize)[1][:, 0]
        return gates.sum(), gates

    def exact(logits):
        scores = SCORES["sqrtsoftplus"](logits)
        return scores[:, 0] / (scores.sum(axis=1) if normalize else 1)

    logits = np.array([[x, x / 2 if x > 0 else x - 1, -np.inf] for x in (-120, -20, -3, 0, 900)])
    gradient, gates = platform.run(jax.grad(first_gates, has_aux=True), logits.astype(F32))
    step = np.array([1e-5, 0, 0])
    np.testing.assert_allclose(gates, exact(logits), 1e-5)
    slope = (exact(logits + step) - exact(logits - step)) / 2e-5
    np.testing.assert_allclose(gradient[:, 0], slope, 1e-4)
    assert_equal(gradient[:, 2], 0)


@pytest.mark.parametrize("options", [{}, {"groups": 4, "top_groups": 2}])
def test_ties_go_to_the_lower_id(platform, options):
    logits = np.array([[-0.0, -0.0, 0, 0, 0, 0, 0, 0], [0, 0, 1, 1, 1, 1, 1, 1]], F32)
    assert_equal(platform.run(lambda x: route(x, 3, **options)[0], logits), [[0, 1, 2], [2, 3, 4]])


@pytest.mark.cpu_every(4)
@pytest.mark.parametrize("scoring", SCORES)
@pytest.mark.parametrize(
    ("groups", "size", "top_groups", "group_best", "k"),
    [(12, 5, 3, 3, 7), (1, 1, 1, 1, 1), (8, 32, 4, 2, 8), (37, 9, 20, 1, 40), (512, 2, 9, 2, 18)],
)
def test_groups_that_are_full_of_ties(
    platform, rng, scoring, groups, size, top_groups, group_best, k
):
    logits = rng.choice(np.array([-1.3, 0.2, 0.7, 2.1], F32), (33, groups * size))
    options = {"groups": groups, "top_groups": top_groups, "group_best": group_best}
    ids, _ = platform.run(lambda x: route(x, k, scoring=scoring, **options), logits)
    for token, row in enumerate(logits.astype(F64)):
        scores = SCORES[scoring](row).reshape(groups, size)
        worths = np.sort(scores)[:, -group_best:].sum(axis=1)
        scores[best(worths, groups)[top_groups:]] = -np.inf
        assert_equal(ids[token], best(scores.ravel(), k))


@pytest.mark.parametrize("scoring", SCORES)
@pytest.mark.parametrize("normalize", [False, True])
def test_a_replay_under_a_mask(platform, rng, scoring, normalize):
    replay = np.array([[5, 0, 9], [3, -7, 2], [EXPERTS, 1, 1], [-1, -1, -1], [1, 2, 3]], np.int32)
    expected = np.array([[5, 0, 9], [3, -1, 2], [-1, 1, 1], [-1, -1, -1], [-1, -1, -1]])
    logits, weights = rng.normal(size=(5, EXPERTS)).astype(F32), np.array([1, 2, 4], F32)
    logits[3:] = np.nan

    def loss(row, ids, mask, scale):
        options = {"scoring": scoring, "normalize": normalize, "scale": scale}
        ids, gates = route(row, 3, expert_ids=ids, mask=mask, **options)
        return (gates * weights).sum(), (ids, gates)

    def exact(logits):
        scores = np.array([SCORES[scoring](row) for row in logits])
        gates = np.take_along_axis(scores, expected[:3], axis=1) * (expected[:3] >= 0)
        return 2 * gates / (gates.sum(axis=1, keepdims=True) if normalize else 1)

    each = jax.vmap(jax.grad(loss, has_aux=True), (0, 0, 0, None))
    mask = np.array([1, 1, 1, 1, 0], np.int32)
    gradient, (ids, gates) = platform.run(each, logits, replay, mask, np.float32(2))
    assert_equal(ids, expected)
    assert_within(gates[:3], exact(logits[:3].astype(F64)), 1e-5)
    step = 1e-6 * rng.normal(size=(3, EXPERTS))
    change = (exact(logits[:3] + step) - exact(logits[:3] - step)) @ weights / 2
    np.testing.assert_allclose((gradient[:3] * step).sum(axis=1), change, 1e-3, 1e-12)
    assert not gates[3:].any() and not gradient[3:].any()


@pytest.mark.parametrize(
    ("scoring", "normalize"), [("softmax", False), ("sigmoid", True), ("sqrtsoftplus", True)]
)
def test_first_and_second_derivatives_in_both_modes(platform, rng, scoring, normalize):
    logits, step = rng.normal(size=(2, 12, EXPERTS)).astype(F32)
    ids, weights = np.argsort(-logits)[:, :3], np.array([1, -2, 4], F32)

    def loss(logits):
        chosen, gates = route(logits, 3, scoring=scoring, normalize=normalize, scale=1.5)
        return (gates**2 * weights).sum() + 30 * balance_loss(logits, chosen, scoring=scoring)

    def exact(distance):
        moved = logits + distance * step.astype(F64)
        gates = np.take_along_axis(np.array([SCORES[scoring](row) for row in moved]), ids, axis=1)
        gates *= 1.5 / (gates.sum(axis=1, keepdims=True) if normalize else 1)
        return (gates**2 * weights).sum() + 30 * reference_balance(moved, ids, scoring)

    def run(logits, step):
        return jax.jvp(loss, (logits,), (step,))[1], *jax.jvp(jax.grad(loss), (logits,), (step,))

    slope, gradient, curvature = platform.run(run, logits, step, launches=["route", "balance"])
    before, at, after = map(exact, (-1e-4, 0, 1e-4))
    assert [slope, (gradient * step).sum()] == pytest.approx([(after - before) / 2e-4] * 2, 1e-3)
    assert (curvature * step).sum() == pytest.approx((after - 2 * at + before) / 1e-8, 1e-3)


def test_no_array_has_tokens_by_choices_by_experts():
    def loss(logits):
        ids, gates = route(logits, 3)
        return (gates**2).sum() + balance_loss(logits, ids)

    program = jax.jit(jax.value_and_grad(loss)).lower(np.zeros((50, 7), F32)).as_text()
    assert "<50x7x" in program and "<50x3x7x" not in program


def test_a_nan_logit_is_not_hidden(cpu):
    assert np.isnan(cpu.run(lambda x: route(x, 2)[1], np.full(4, np.nan, F32))).all()


def test_a_masked_expert_of_a_kept_group_comes_before_other_groups(cpu):
    options = {"bias": [0, 0, 0, 9, 9, -np.inf], "groups": 2, "top_groups": 1}
    assert_equal(cpu.run(lambda x: route(x, 3, **options)[0], np.zeros(6, F32)), [3, 4, 5])


def test_a_masked_expert_comes_after_an_unlikely_one(cpu):
    assert_equal(cpu.run(lambda x: route(x, 2)[0], np.array([-np.inf, -110, 0], F32)), [2, 1])


def test_an_axis_over_which_the_tokens_agree_changes_no_mean(cpu, rng):
    logits, ids = rng.normal(size=(8, 4)).astype(F32), rng.integers(0, 4, (8, 2), np.int32)
    mapped = jax.shard_map(lambda *args: balance_loss(*args, axis_name=("a", "b")), out_specs=P())
    loss, _ = run_sharded(mapped, make_mesh("explicit", a=2, b=2), P("a"), (logits, ids))
    assert float(loss) == pytest.approx(reference_balance(logits, ids), 1e-5)


@pytest.mark.parametrize("scoring", SCORES)
def test_balance_loss_leaves_out_tokens_without_experts(platform, rng, scoring):
    logits, ids = rng.normal(size=(40, EXPERTS)).astype(F32), rng.integers(-1, EXPERTS + 1, (40, 3))
    ids[:7], logits[:7] = [-1, EXPERTS, -5], np.nan
    step = jax.value_and_grad(lambda *args: balance_loss(*args, scoring=scoring))
    run = platform.compile(step, logits, ids.astype(np.int32))
    loss, gradient = run(logits, ids.astype(np.int32))
    assert loss == pytest.approx(reference_balance(logits, ids, scoring), 1e-5)
    assert np.isfinite(gradient).all() and gradient[7:].any() and not gradient[:7].any()
    assert run(logits, np.full(ids.shape, -1, np.int32))[0] == 0
    even = np.arange(48, dtype=np.uint8).reshape(-1, 3) % EXPERTS
    assert balance_loss(logits[7:23], even, scoring=scoring) == pytest.approx(1, 1e-5)


@pytest.mark.parametrize("way", ["auto", "explicit", "shard_map"])
def test_on_a_mesh(cpu, rng, way):
    def loss(logits, axis_name=None):
        options = {"bias": np.arange(EXPERTS) / 99, **MODELS["DeepSeek-V3"][0]}
        ids, _ = route(logits, 4, mask=logits.sum(axis=-1) > 0, **options)
        ids, gates = route(logits, 4, expert_ids=ids, **options)
        return balance_loss(logits, ids, scoring="sigmoid", axis_name=axis_name), gates

    logits, function, spec = rng.normal(size=(8, 4, EXPERTS)).astype(F32), loss, P("a", None, "b")
    if way == "shard_map":
        spec = P(("a", "b"))
        function = jax.shard_map(lambda x: loss(x, ("a", "b")), out_specs=(P(), spec))
    mesh = make_mesh("auto" if way == "auto" else "explicit", a=2, b=2)
    actual, _ = run_sharded(jax.value_and_grad(function, has_aux=True), mesh, (spec,), (logits,))
    assert_trees_close(actual, jax.jit(jax.value_and_grad(loss, has_aux=True))(logits))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"k": 0}, "k must be from 1 to 8"),
        ({"k": 9}, "k must be from 1 to 8"),
        ({"k": 2.0}, "k must be a Python or NumPy integer"),
        ({"scoring": "tanh"}, "scoring"),
        ({"bias": np.zeros(7)}, r"bias must have shape \(8,\)"),
        ({"groups": 2, "top_groups": 1, "group_best": 5}, "group_best must be from 1 to 4"),
        ({"expert_ids": [[0], [1], [2]]}, r"expert_ids must have shape \(3, 2\)"),
        ({"expert_ids": np.zeros((3, 2))}, "expert_ids must hold integers"),
        ({"mask": [True]}, r"mask must have shape \(3,\)"),
        ({"mask": np.zeros(3)}, "mask must hold bools"),
        ({"groups": 4}, "top_groups"),
        ({"groups": 3, "top_groups": 1}, "groups must divide"),
        ({"groups": 4, "top_groups": 5}, "top_groups must be from 1 to 4"),
        ({"groups": 4, "top_groups": 1, "k": 3}, "k must be from 1 to 2"),
    ],
)
def test_bad_options(cpu, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jax.eval_shape(lambda x: route(x, **({"k": 2} | options)), np.zeros((3, 8), F32))


def test_bad_arguments_of_the_loss(cpu):
    with pytest.raises(ValueError, match="expert_ids must have shape"):
        balance_loss(np.zeros((3, 8)), [[0], [1]])
    with pytest.raises(ValueError, match=r"axis_name='a'.*shard_map"):
        balance_loss(np.zeros((2, 8)), [[0], [1]], axis_name="a")
