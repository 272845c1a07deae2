"""Whisper's sequential decoding: with a scripted model, and with whisper-tiny."""

import difflib
import os
import re
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from transformers import WhisperTimeStampLogitsProcessor

from loomgrad_models.speech import SAMPLE_RATE, Transcriber
from loomgrad_models.speech.decoding import Decoding
from loomgrad_models.speech.long_form import TIMESTAMP_STEP, LongForm
from loomgrad_models.speech.protocol import Protocol

END, START, ENGLISH, FRENCH, TRANSCRIBE, PREVIOUS, NO_SPEECH, PLAIN, T = range(20, 29)
STEPS = 100  # in a window. T + n is the timestamp of step n.


def protocol(**settings):
    return Protocol(
        decoder_start_token_id=START,
        eos_token_id=END,
        no_timestamps_token_id=PLAIN,
        prev_sot_token_id=PREVIOUS,
        lang_to_id={"<|en|>": ENGLISH, "<|fr|>": FRENCH},
        task_to_id={"transcribe": TRANSCRIBE},
        **settings,
    )


def says(*tokens, first=FRENCH, rivals=0):
    """The logits of a model that wants these tokens, and words after 10 as much, if `rivals`."""
    logits = np.zeros((len(tokens) + 3, T + STEPS + 1), np.float32)
    for row, token in zip(logits, [first, TRANSCRIBE, *tokens, END], strict=True):
        row[token] = 50
        row[10 : 10 + rivals * (token < 10)] = 49.9
    return logits


def transcribed(script, steps, **settings):
    """The words, and for each pass its start, its decoding and its temperature."""
    passes, script = [], iter(script)

    def decode(window, decoding):
        passes.append((int(window[0]), decoding))
        assert END in map(decoding.choose, next(script))

    spell = lambda tokens: "".join(f" word{token}" for token in tokens)  # noqa: E731
    long_form = LongForm(protocol(**settings), STEPS * TIMESTAMP_STEP, 16, decode, spell)
    words = list(long_form.words(np.arange(steps).repeat(TIMESTAMP_STEP), None))
    assert next(script, None) is None
    return words, [start for start, _ in passes], [decoding for _, decoding in passes]


@pytest.mark.parametrize("conditions", [True, False])
def test_a_window_starts_where_the_last_complete_segment_ended(conditions):
    script = [
        says(T, 1, T + 30, T + 30, 2, T + 70, T + 75, 3),  # the third segment is cut
        says(T + 5, 3, 4, T + 60, T + 60, 5, T + 90, first=ENGLISH),  # and then nothing is said
        says(T, 6, 7),
    ]
    words, starts, passes = transcribed(script, 200, condition_on_prev_tokens=conditions)
    assert (words, starts) == ([1, 2, 3, 4, 5, 6, 7], [0, 70, 170])
    assert [each.opening for each in passes] == [[START, FRENCH, TRANSCRIBE]] * 3
    assert [each.prompt for each in passes[1:]] == [
        [PREVIOUS, T, 1, T + 30, T + 30, 2, T + 70] * conditions + [START],
        [PREVIOUS, T + 5, 3, 4, T + 60, T + 60, 5, T + 90] * conditions + [START],
    ]


@pytest.mark.parametrize("settings", [{}, {"compression_ratio_threshold": 1.35}])
def test_repeated_or_unsure_text_is_drawn_again_and_silence_is_skipped(settings):
    stuck, unsure = says(T, *[1] * 40), says(T, 1, 2, 3, 4, rivals=9)
    silent = says(T, 1, 2, 3, 4, first=NO_SPEECH, rivals=9)
    script = [stuck, unsure, stuck, says(T, 5, T + 9), silent, says(T, 6, first=NO_SPEECH)]
    words, starts, passes = transcribed(script, 300, **settings)
    assert (words, starts) == ([5, 6], [0, 0, 0, 0, 100, 200])
    assert [each.temperature for each in passes] == [0, 0.2, 0.4, 0.6, 0, 0]
    assert passes[-1].prompt == [START]  # what was drawn at 0.6 is no prompt


def test_the_folder_may_turn_the_fallbacks_off():
    script = [says(T, *[1] * 40), says(T, 2, 3, 4, rivals=9)]
    assert transcribed(script, 200, temperature=[0])[0] == [1] * 40 + [2, 3, 4]


@pytest.mark.parametrize("seed", range(8))
def test_the_timestamp_rules_are_those_of_transformers(seed):
    settings = {"eos_token_id": END, "no_timestamps_token_id": PLAIN, "bos_token_id": END}
    config = SimpleNamespace(**settings, max_initial_timestamp_index=5)
    rules, random = WhisperTimeStampLogitsProcessor(config, 1), np.random.default_rng(seed)
    decoding = Decoding(protocol(max_initial_timestamp_index=5), [START])
    for _ in range(40):
        logits = random.normal(0, 2, T + STEPS + 1).astype(np.float32)
        logits[END + 1 : T], logits[T:] = -np.inf, logits[T:] - np.arange(STEPS + 1) / 8
        wanted = rules(torch.tensor([[START, *decoding.tokens]]), torch.tensor(logits[None]))
        assert decoding.choose(logits) == wanted.argmax()


TEXT = """The old harbor was quiet when the first boats came back in the morning. A few children
stood on the wall and counted the boxes of fish. Their mother had told them to be home before noon,
but nobody was looking at the clock. Later the wind turned to the north and the sky became dark.
The captain said that a storm would reach the island by evening, so the men tied every rope twice.
In the village the baker closed his windows and carried the bread inside. When the rain finally
arrived, the whole family was sitting around the kitchen table, drinking hot tea and telling
stories about the long winter when the river froze."""


@pytest.mark.extended
@pytest.mark.skipif(
    not (shutil.which("flite") or os.environ.get("LOOM_REQUIRE_ALL_BACKENDS")), reason="needs flite"
)
def test_whisper_tiny_keeps_the_words_wherever_a_window_ends(tmp_path):
    path, voice = tmp_path / "speech.wav", ["-voice", "rms", "--setf", "duration_stretch=1.15"]
    subprocess.run(["flite", *voice, "-t", TEXT, "-o", path], check=True)
    samples, rate = soundfile.read(path, dtype="float32")
    assert rate == SAMPLE_RATE
    assert len(samples) > 40 * rate
    transcriber, wanted = Transcriber("openai/whisper-tiny"), re.findall(r"\w+", TEXT.lower())
    for seconds in (0, 3.7):
        text = transcriber(np.pad(samples, (int(seconds * rate), 0)))
        found = re.findall(r"\w+", text.lower())
        assert abs(len(found) - len(wanted)) <= 2, text  # it mishears a few, as in short audio
        assert difflib.SequenceMatcher(None, wanted, found, False).ratio() > 0.95, text
