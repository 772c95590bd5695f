"""The Python blocks of each page run, in order, in a process of their own. Links lead somewhere."""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jax_keel
from jax_keel import config
from jax_keel.bridge import hooks

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=name_of)
def test_examples_run(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    process = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_public_name_option_variable_and_patch():
    settings = [field.name for kind in (config.Options, config.Settings) for field in dataclasses.fields(kind)]
    wanted = [f"`{config.PREFIX}{name.upper()}`" for name in settings]
    wanted += [f"`{path.replace(':', '.')}`" for path in hooks.PATCHES]
    for name in jax_keel.__all__:
        if inspect.isclass(public := getattr(jax_keel, name)):
            wanted += [f"`{x}" for x in (name, *vars(public), *inspect.get_annotations(public)) if x[0] != "_"]
        else:
            parameters = [x.replace(annotation=x.empty) for x in inspect.signature(public).parameters.values()]
            wanted.append(f"`{name}{inspect.Signature(parameters)}`")
    text = (ROOT / "docs" / "reference.md").read_text()
    assert [x for x in wanted if x not in text] == []
