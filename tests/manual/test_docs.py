"""The manual's Python blocks run, each page as one program, and its links lead somewhere."""

import re

import pytest
from programs import ROOT, run_python

PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
NO_FALLBACK = "import warnings, jax_sgmm; warnings.simplefilter('error', jax_sgmm.FallbackWarning)"


@pytest.mark.parametrize("page", [page for page in PAGES if PYTHON_BLOCK.search(PAGES[page])])
def test_the_code_runs(page, tmp_path):
    program = "\n".join([NO_FALLBACK, *PYTHON_BLOCK.findall(PAGES[page])])
    (tmp_path / "page.py").write_text(program, encoding="utf-8")
    simulated = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"} if "mesh" in program else {}
    run_python(tmp_path / "page.py", **simulated)


@pytest.mark.parametrize("page", PAGES)
def test_local_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", PYTHON_BLOCK.sub("", PAGES[page]))
    assert [target for target in targets if not ((ROOT / page).parent / target).exists()] == []
