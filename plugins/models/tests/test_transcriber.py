"""A Transcriber on a small Whisper with random weights, against transformers' logits."""

import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import torch
import transformers

from loomgrad import Tensor
from loomgrad_models.errors import ModelError
from loomgrad_models.speech import Transcriber, Whisper

END, START, ENGLISH, FRENCH, TRANSLATE, TRANSCRIBE, PLAIN = range(43, 50)
SOUNDS = np.float32([np.random.default_rng(0).normal(size=3200), np.sin(np.arange(3200)) / 100])
LENGTH = 24


@pytest.fixture(scope="module")
def reference(randomized):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        vocab_size=50,
        pad_token_id=END,
        num_mel_bins=8,
        d_model=32,
        max_source_positions=10,
        max_target_positions=LENGTH,
        **{f"{part}_{name}": sizes[name] for part in ("encoder", "decoder") for name in sizes},
    )
    model = randomized(transformers.WhisperForConditionalGeneration(config))
    model.model.decoder.embed_positions.weight *= 6  # or it repeats one token
    model.model.decoder.layers[0].self_attn.out_proj.weight *= 6  # so that the opening matters
    return model


@pytest.fixture(scope="module")
def saved(reference, tmp_path_factory, byte_tokenizer, update_json):
    reference.save_pretrained(folder := tmp_path_factory.mktemp("whisper"))
    byte_tokenizer.save(str(folder / "tokenizer.json"))
    update_json(
        folder / "generation_config.json",
        decoder_start_token_id=START,
        eos_token_id=END,
        no_timestamps_token_id=PLAIN,
        suppress_tokens=[END],
        begin_suppress_tokens=None,
        lang_to_id={"<|en|>": ENGLISH, "<|fr|>": FRENCH},
        task_to_id={"translate": TRANSLATE, "transcribe": TRANSCRIBE},
    )
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "a")


def expected(reference, sound, language=ENGLISH, task=TRANSCRIBE, begun=()):
    extract = transformers.WhisperFeatureExtractor(feature_size=8)
    features = extract(sound, sampling_rate=16000, max_length=len(sound), return_tensors="pt")
    text = [START, language, task, PLAIN, *begun]
    while len(text) <= LENGTH:
        logits = reference(**features, decoder_input_ids=torch.tensor([text])).logits
        text.append(int(logits[0, -1, :END].argmax()))
    return text[4:]


@pytest.mark.parametrize(
    "settings",
    [
        {"language": "french", "task": "translate"},
        {"language": "<|fr|>", "task": "translate", "forced_decoder_ids": [[1, ENGLISH]]},
        {"forced_decoder_ids": [[1, FRENCH], [2, TRANSLATE], [3, PLAIN]]},
    ],
)
def test_the_folder_sets_language_and_task(reference, folder, update_json, settings):
    update_json(folder / "generation_config.json", **settings)
    wanted = expected(reference, SOUNDS[0], FRENCH, TRANSLATE)
    assert wanted != expected(reference, SOUNDS[0], FRENCH)
    assert wanted != expected(reference, SOUNDS[0], ENGLISH, TRANSLATE)
    assert list(Transcriber(folder).tokens(SOUNDS[0])) == wanted


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("generation", {"language": "german"}, "language 'german'"),
        ("generation", {"task": "sing"}, "task 'sing'"),
        ("generation", {"forced_decoder_ids": [[1, 7]]}, "forced_decoder_ids has the token 7"),
        ("preprocessor", {"hop_length": 320}, "hop_length"),
        ("preprocessor", {"dither": 0.1}, "dither"),
    ],
)
def test_settings_that_cannot_be_followed_are_named(folder, update_json, name, settings, cause):
    update_json(folder / f"{name}_config.json", **settings)
    with pytest.raises(ModelError, match=cause):
        Transcriber(folder)


def test_streams_and_threads_do_not_mix(reference, saved):
    transcriber, wanted = Transcriber(saved), [expected(reference, sound) for sound in SOUNDS]
    assert wanted[0] != wanted[1]
    found = zip(*(transcriber.tokens(sound, "en") for sound in SOUNDS), strict=True)
    assert list(found) == list(zip(*wanted, strict=True))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda sound: list(transcriber.tokens(sound, "en")), SOUNDS)) == wanted


def test_new_weights_are_followed(reference, saved):
    transcriber, changed = Transcriber(saved), type(reference).from_pretrained(saved)
    stream = transcriber.tokens(SOUNDS[0], "en")
    begun = list(islice(stream, 8))
    transcriber.model.encoder.layer_norm.weight *= -3
    changed.requires_grad_(False).model.encoder.layer_norm.weight *= -3
    wanted = expected(changed, SOUNDS[0], begun=begun)
    assert begun + list(stream) == wanted != expected(reference, SOUNDS[0])


def test_samples_without_a_meaning_are_refused(reference, saved):
    transcriber = Transcriber(saved)
    with pytest.raises(ModelError, match="int16"):
        transcriber(np.zeros(100, np.int16))
    with pytest.raises(ModelError, match="NaN"):
        transcriber(np.full(100, math.nan, np.float32), "en")
    assert list(transcriber.tokens(SOUNDS[0], "en")) == expected(reference, SOUNDS[0])


@pytest.mark.parametrize("rate", ["dropout", "attention_dropout", "activation_dropout"])
def test_dropout_applies_in_training(folder, update_json, close, rate):
    update_json(folder / "config.json", **{rate: 1.0})
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(
        folder, attn_implementation="eager"
    )
    features, tokens = Tensor.arange(320).sin().reshape(2, 8, 20), [[START, 3, 4]] * 2
    wanted = reference.train()(torch.tensor(features.numpy()), None, torch.tensor(tokens)).logits
    with Tensor.train():
        close(Whisper.from_pretrained(folder)(features, Tensor(tokens)), wanted)


def test_layerdrop_is_refused_in_training(folder, update_json):
    update_json(folder / "config.json", encoder_layerdrop=0.1)
    model, features = Whisper.from_pretrained(folder), Tensor.zeros(1, 8, 20)
    assert len(model.listen(features)) == 1
    with Tensor.train(), pytest.raises(ModelError, match="encoder_layerdrop"):
        model.listen(features)
