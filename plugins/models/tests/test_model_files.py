"""Folders as people have them, and as nobody should."""

import json
import random
import shutil

import pytest
from safetensors.numpy import save_file

from loomgrad.extend import FileFormatError
from loomgrad_models import bert, clip, diffusion, language, speech, vision
from loomgrad_models.errors import ModelError

INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def sharded(small):
    return small("llama", num_hidden_layers=1, intermediate_size=256)[0]


@pytest.fixture
def folder(sharded, tmp_path):
    return shutil.copytree(sharded, tmp_path / "modèle à moi")


def test_files_saved_on_windows(folder, sharded, command):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    options = "generate", "--max-tokens", 2, "--temperature", 0, "--model"
    status, text, notes = command(*options, folder, "--prompt", "\ufeffab")
    assert (status, text) == command(*options, sharded, "--prompt", "ab")[:2]
    assert notes.startswith("2 prompt tokens")


@pytest.mark.parametrize("pattern", ["tokenizer.json", "*.safetensors"])
def test_a_git_lfs_pointer_is_named(folder, lfs_pointer, pattern):
    (path := min(folder.glob(pattern))).write_bytes(lfs_pointer)
    with pytest.raises(FileFormatError, match=f"{path.name} is a Git LFS pointer"):
        language.load(folder)


@pytest.mark.parametrize("place", ["../out", "{above}/out", "in/../../out", "..\\out", "C:out"])
def test_an_index_cannot_leave_its_folder(folder, place):
    index = json.loads((folder / INDEX).read_text())
    name, shard = next(iter(index["weight_map"].items()))
    shutil.copy(folder / shard, folder.parent / "out")
    index["weight_map"][name] = place.format(above=folder.parent)
    (folder / INDEX).write_text(json.dumps(index))
    with pytest.raises(ModelError, match="outside its folder"):
        language.load(folder)


def test_deep_json_is_refused(folder):
    (folder / "config.json").write_text("[" * 100_000)
    with pytest.raises(ModelError, match=r"config\.json: maximum recursion"):
        language.load(folder)


@pytest.mark.parametrize("name", ["config.json", INDEX, "generation_config.json"])
def test_fuzzed_folders(folder, mutants, name):
    refused = 0
    for data in mutants((folder / name).read_bytes(), 30):
        (folder / name).write_bytes(data)
        try:
            language.load(folder)
        except ModelError as error:
            assert folder.name in str(error)
            refused += 1
    assert refused > 15


SMALLEST = {
    language.GPT2: {"n_layer": 1},
    language.Llama: {"num_hidden_layers": 1},
    bert.Bert: {"num_hidden_layers": 1},
    clip.ClipText: {"num_hidden_layers": 1},
    speech.Whisper: {"encoder_layers": 1, "decoder_layers": 1},
    vision.ResNet: {"depths": [1], "hidden_sizes": [8]},
    vision.EfficientNet: {"depth_coefficient": 1, "num_block_repeats": [1]},
    diffusion.Autoencoder: {"block_out_channels": [32], "layers_per_block": 1},
    diffusion.UNet: {
        "block_out_channels": [32],
        "down_block_types": ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"],
        "layers_per_block": 1,
    },
}
ODD = [0, -1, 1, 7, 10**6, 10**9, 10**30, 1e308, float("nan"), [], [1] * 999, [10**6], "x", None]


@pytest.mark.parametrize("model", SMALLEST)
def test_no_value_in_a_configuration_hangs_or_crashes(tmp_path, model):
    save_file({}, tmp_path / f"{model.weights_stem}.safetensors")
    cases = [{key: value} for key in model.config_type.__struct_fields__ for value in ODD]
    for case in random.Random(0).sample(cases, 12):
        (tmp_path / "config.json").write_text(json.dumps(SMALLEST[model] | case))
        with pytest.raises(ModelError):
            model.from_pretrained(tmp_path)
