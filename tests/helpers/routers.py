"""Public models' routers for one token, each giving `{expert: gate}` best first."""

import numpy as np


def softmax(values):
    powers = np.exp(values - values.max())
    return powers / powers.sum()


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def sqrtsoftplus(values):
    return np.sqrt(np.logaddexp(0, values))


SCORES = {"softmax": softmax, "sigmoid": sigmoid, "sqrtsoftplus": sqrtsoftplus}


def best(values, count):
    return np.argsort(-values, kind="stable")[:count]


def softmax_then_choose(logits, _, k):
    chosen = best(logits, k)
    return dict(zip(chosen, softmax(logits)[chosen], strict=True))


def renormalized(logits, _, k):
    gates = softmax_then_choose(logits, None, k)
    return {expert: gate / sum(gates.values()) for expert, gate in gates.items()}


def choose_then_softmax(logits, _, k):
    chosen = best(logits, k)
    return dict(zip(chosen, softmax(logits[chosen]), strict=True))


def within_two_of_four_groups(logits, bias, k):
    scores = sigmoid(logits)
    runs = (scores + bias).reshape(4, -1)
    runs[best(np.sort(runs)[:, -2:].sum(axis=1), 4)[2:]] = -np.inf
    chosen = best(runs.ravel(), k)
    return dict(zip(chosen, 2.5 * scores[chosen] / scores[chosen].sum(), strict=True))


def within_the_groups_of_the_best_experts(logits, bias, k):
    scores = softmax(logits)
    runs = (scores + bias).reshape(4, -1)
    runs[best(runs.max(axis=1), 4)[2:]] = -np.inf
    chosen = best(runs.ravel(), k)
    return dict(zip(chosen, 16 * scores[chosen], strict=True))


def roots_of_softplus(logits, bias, k):
    scores = sqrtsoftplus(logits)
    chosen = best(scores + bias, k)
    return dict(zip(chosen, 1.5 * scores[chosen] / scores[chosen].sum(), strict=True))


# The options of `route`, and the model's own steps.
MODELS = {
    "Mixtral and Qwen3": ({}, renormalized),
    "Qwen3 without norm_topk_prob": ({"normalize": False}, softmax_then_choose),
    "gpt-oss and Granite": ({}, choose_then_softmax),
    "DeepSeek-V2": (
        {"groups": 4, "top_groups": 2, "group_best": 1, "normalize": False, "scale": 16},
        within_the_groups_of_the_best_experts,
    ),
    "DeepSeek-V4": ({"scoring": "sqrtsoftplus", "scale": 1.5}, roots_of_softplus),
    "DeepSeek-V3": (
        {"scoring": "sigmoid", "groups": 4, "top_groups": 2, "scale": 2.5},
        within_two_of_four_groups,
    ),
}


def reference_balance(logits, ids, scoring="softmax"):
    experts = logits.shape[-1]
    named = (ids >= 0) & (ids < experts)
    rows = logits[named.any(axis=1)].astype(np.float64)
    scores = np.array([SCORES[scoring](row) for row in rows])
    shares = np.bincount(ids[named], minlength=experts) / named.sum()
    return experts * shares @ (scores / scores.sum(axis=1, keepdims=True)).mean(axis=0)
