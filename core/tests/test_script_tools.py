"""`loomgrad.helpers`, and the command line."""

import pstats

import pytest

from loomgrad import cli, helpers


def test_getenv_converts_to_the_type_of_its_default(monkeypatch):
    monkeypatch.setenv("SOME_COUNT", "0")
    found = [helpers.getenv("SOME_COUNT", default) for default in (1, 1.0, "", True)]
    assert repr(found) == "[0, 0.0, '0', False]"
    monkeypatch.setenv("SOME_COUNT", "many")
    with pytest.raises(ValueError, match="SOME_COUNT='many'"):
        helpers.getenv("SOME_COUNT")


def test_timing_and_profiling(capsys, tmp_path):
    with helpers.Timing("off", enabled=False), helpers.Timing("on ", lambda ns: f" {ns > 0}"):
        pass
    assert capsys.readouterr().out.split()[::2] == ["on", "ms"]
    with helpers.Profiling(frac=1.0, fn=tmp_path / "stats"):
        helpers.flatten([[1]])
    assert "flatten" in capsys.readouterr().out
    assert "flatten" in pstats.Stats(str(tmp_path / "stats")).get_stats_profile().func_profiles


def test_progress_bars(capsys):
    for number in (bar := helpers.trange(3)):
        bar.set_description(f"loss {number}")
    shown = capsys.readouterr().err
    assert "loss 2" in shown
    assert "3/3" in shown


def test_the_devices_command(capsys):
    assert cli.main(["devices"]) == 0
    assert "loomgrad-backend-cpu" in capsys.readouterr().out
