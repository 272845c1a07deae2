"""The examples in the manual run, and its table of settings is whole."""

import doctest
import inspect
import re
import runpy
from pathlib import Path

import pytest

from loomgrad import Tensor, settings

DOCS = Path(__file__).parents[2] / "docs"
PAGES = {page.name: page.read_text("utf-8") for page in sorted(DOCS.glob("*.md"))}


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if "\n>>> " in text])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = PAGES[page].replace("```", "")
    examples = doctest.DocTestParser().get_doctest(text, {}, page, page, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples)
    assert attempted
    assert not failed


def test_the_readme_s_example_prints_what_it_says(capsys):
    readme = (DOCS.parent / "README.md").read_text("utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    exec(code, {})
    assert capsys.readouterr().out.strip() == code.rpartition("# ")[2].strip()


def test_every_public_member_of_tensor_has_an_example():
    public = [name for name in dir(Tensor) if not name.startswith("_")]
    docs = {name: inspect.getattr_static(Tensor, name).__doc__ or "" for name in public}
    assert [name for name, text in docs.items() if ">>>" not in text] == []


def test_the_table_of_targets_is_the_code_s():
    tool = runpy.run_path(DOCS.parent / "tools" / "target_table.py")
    assert tool["table"]() in PAGES["backend-guide.md"], "run `make pin`"


def test_every_setting_is_listed():
    listed = re.findall(r"^\| `(\w+)` \| `?(\w*)", PAGES["settings.md"], re.MULTILINE)
    assert dict(listed) == {name: each.bare for name, each in settings.ALL.items()}
