"""The manual's code runs, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, files_in, run_python, run_script

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def code_of(page):
    return "\n".join(blocks(page, "python"))


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in ("arrays", "changes", "migrating", "pipelines", "programs", "waiting")),
    ],
)
def test_a_page_prints_what_it_says(page):
    assert run_script(code_of(page)).split() == "".join(blocks(page, "text")).split()


def test_the_sweep_is_grouped_filtered_and_exported_from_a_shell():
    run_script(code_of("docs/sweeps.md"))
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for command, printed in zip(blocks("docs/sweeps.md", "sh"), blocks("docs/sweeps.md", "text"), strict=True):
        assert subprocess.check_output(command, shell=True, text=True, env=environment).split() == printed.split()


def test_the_guide():
    assert "['n=10: 9" in run_script(code_of("docs/guide.md"))
    assert {"report.html", "study.parquet"} <= set(files_in("."))


def test_the_demo_agrees_with_enumeration_and_computes_nothing_twice():
    first, again = (run_python(ROOT / "docs/examples/interval_coverage.py", "reg", 2000).stdout for _ in range(2))
    rows = [list(map(float, line.split())) for line in first.splitlines()[3:]]
    assert (len(rows), rows[-1][:2], rows[-1][3]) == (12, [40, 0.5], 0.91931)
    assert all(abs(wald - exact) < 0.04 and abs(wilson - also) < 0.04 for _, _, wald, exact, wilson, also in rows)
    assert again == first.replace("of which 0", "of which 24,000")


def test_the_comparison_of_methods():
    assert "The scores equal GridSearchCV's." in run_python(ROOT / "docs/examples/compare_methods.py").stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\(([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], link
