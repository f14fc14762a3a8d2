"""What users read in an editor or a profile: examples, literal types and name scopes."""

import doctest
import inspect
import re
from typing import get_args

import calls
import jax
import pytest

import jax_sgmm
from jax_sgmm import interop
from jax_sgmm._src.core.activations import ACTIVATIONS, ActivationName, GatedName
from jax_sgmm._src.core.recipes import RECIPES, RecipeName

CLASSES = ("ClampedSwiGLU", "Experts", "LoRA", "Parallel", "Quantized", "Recipe")
DOCUMENTED = {
    f"{module.__name__}.{name}": value
    for module in (jax_sgmm, interop)
    for name in module.__all__
    if inspect.isfunction(value := getattr(module, name)) or name in CLASSES
}


@pytest.mark.parametrize("name", DOCUMENTED)
def test_the_example_runs(platform, name):
    example = doctest.DocTestParser().get_doctest(
        inspect.getdoc(DOCUMENTED[name]), {}, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed


def test_the_literals_list_the_tables():
    assert set(get_args(RecipeName)) == set(RECIPES)
    for literal, gated in ((ActivationName, False), (GatedName, True)):
        assert set(get_args(literal)) == {
            name for name, row in ACTIVATIONS.items() if row.gated == gated
        }


def test_a_profile_names_each_step(platform):
    text = jax.jit(calls.step("moe_layer")).lower(*calls.arguments()).as_text(debug_info=True)
    for scope in ("forward", "dgrad", "wgrad", "quantize", "sort_by_expert", "dispatch", "combine"):
        assert re.search(rf'["/(]{scope}\)*/', text), scope
