"""`loomgrad replay`, in a repository that holds a copy of the core."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import loomgrad
from loomgrad import Context, cli
from loomgrad.extend import Scheduled, collect_events
from loomgrad_viz.replay.models import MODELS


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    core = tmp_path / "core/src/loomgrad"
    shutil.copytree(Path(loomgrad.__file__).parent, core)
    monkeypatch.chdir(tmp_path)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Start"]):
        subprocess.run(["git", *words], check=True)
    return core


def test_a_new_rule_shows_in_the_kernels_that_it_touches(checkout, capsys):
    assert cli.main(["replay", "--device", "NULL", "--model", "decoder"]) == 0
    assert re.fullmatch(r"decoder +\d+ launches .*: none changed\n", capsys.readouterr().out)
    with (checkout / "schedule/prepare.py").open("a") as file:
        file.write("prepare_rules.rule(UPat(Ops.SIGMOID, name='x'))")
        file.write("(lambda x: x.replace(op=Ops.TANH))\n")
    assert cli.main(["replay", "HEAD", "--device", "NULL", "--model", "decoder"]) == 1
    output = capsys.readouterr().out
    assert re.search(r"^--- decoder/(\w+)\n\+\+\+ decoder/\1$", output, re.MULTILINE)
    assert re.search(r"^\+.*tanh", output, re.MULTILINE)
    assert re.search(r"^decoder .*: [12] changed$", output, re.MULTILINE)


def test_bad_requests_are_explained(checkout, capsys):
    assert cli.main(["replay", "no-such-commit"]) == 1
    assert "no-such-commit" in capsys.readouterr().err
    assert cli.main(["replay", "--model", "gpt"]) == 1
    assert "there is no model gpt: choose from convnet" in capsys.readouterr().err


@pytest.mark.parametrize("name", MODELS)
def test_each_model_makes_kernels(name):
    with Context(DEVICE="NULL"):
        step = MODELS[name]()
        with collect_events() as events:
            step()
    assert sum(len(each.schedule.steps) for each in events if isinstance(each, Scheduled)) > 4
