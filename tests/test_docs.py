import re
import shlex
from pathlib import Path

import pytest
from markdown import Markdown

import lightning_ensemble
from lightning_ensemble.cli.main import main
from tests import marks
from tests.data.test_images import write_images
from tests.data.test_table import make_csv

ROOT = Path(__file__).parents[1]
README, HOME, TUTORIAL = ROOT / "README.md", ROOT / "docs/index.md", ROOT / "docs/tutorial.md"
OTHER_PAGES = sorted(set((ROOT / "docs").glob("*.md")) - {HOME, TUTORIAL})


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def run_python_blocks(page, initial_namespace=()):
    namespace = dict(initial_namespace)
    for block in read_code_blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)
    return namespace


def test_home_example_and_dependent_pages_run():
    assert read_code_blocks(README, "python") == read_code_blocks(HOME, "python")
    home_namespace = run_python_blocks(HOME)
    assert home_namespace["probabilities"].shape == (1797, 10) and len(home_namespace["boundary"].samples) == 1200
    for page in OTHER_PAGES:
        run_python_blocks(page, home_namespace)


def test_tutorial_produces_the_documented_results():
    namespace = run_python_blocks(TUTORIAL)
    scores, suspect, is_mislabeled = namespace["scores"], namespace["samples"].suspect, namespace["is_wrong"]
    assert scores["ensemble/test_nll"] < scores["ensemble/test_base_nll"]
    assert (suspect & is_mislabeled).sum() > 0.8 * max(suspect.sum(), is_mislabeled.sum())
    assert namespace["filters"].fitted(namespace["model"])[0].class_weights.argmax() == 8
    assert list(Path("digits").glob("filters-*.pt")) and namespace["exported"].shape == (5, 10)


@marks.small_validation_set
def test_readme_commands_run(tmp_path, capsys):
    Path("patients.csv").write_text(make_csv())
    Path("new_patients.csv").write_text(make_csv())
    write_images(tmp_path / "photos")
    commands = [
        line
        for block in read_code_blocks(README, "sh")
        for line in block.splitlines()
        if line.startswith("lightning-ensemble")
    ]
    overrides = {"images": ["trainer.max_epochs=1", "model.name=squeezenet1_1"], "table": ["data.folds=2"]}
    for arguments in (shlex.split(command, comments=True)[1:] for command in commands):
        main([*arguments, *overrides.get(arguments[1], [])])
    assert len(commands) == 6 and Path("runs/a/model.onnx").exists() and "probability_well" in capsys.readouterr().out


def read_anchors(page):
    html = Markdown(extensions=["fenced_code", "toc"]).convert(page.read_text("utf-8"))
    return re.findall(r'<h\d id="([^"]+)"', html)


def find_broken_links(page):
    broken_links = []
    for link in re.findall(r"\]\(([^)]+)\)", page.read_text("utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in read_anchors(target)):
            broken_links.append(link)
    return broken_links


def test_readme_has_no_broken_links():
    """`scripts/docs` checks the links of the other pages."""
    assert find_broken_links(README) == []


@pytest.mark.parametrize("link", ["missing.md", "page.md#missing", "#missing", "#a-comment"])
def test_broken_link_is_detected(link):
    page = Path("page.md")
    page.write_text(f"# A title\n\n```\n# A comment\n```\n\n[Good](page.md#a-title), [bad]({link})\n")
    assert find_broken_links(page) == [link]


def test_api_reference_lists_every_public_name():
    documented = re.findall(r"^::: lightning_ensemble\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert set(lightning_ensemble.__all__) <= set(documented)
