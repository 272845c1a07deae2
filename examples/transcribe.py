"""Writes down the speech in a sound file, with Whisper. Needs: pip install soundfile soxr."""

import argparse
import sys
from pathlib import Path

import soundfile
import soxr

from loomgrad.extend import LoomError
from loomgrad_models.speech import SAMPLE_RATE, Transcriber


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sound", type=Path, help="WAV, FLAC, Ogg or MP3, at any rate")
    parser.add_argument("--model", default="openai/whisper-base", help="a hub name or a folder")
    parser.add_argument("--language", help="a code such as en; detected if not given")
    arguments = parser.parse_args()

    with arguments.sound.open("rb") as file:
        try:
            channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            sys.exit(f"cannot read {arguments.sound}: {error.error_string}")
    samples = soxr.resample(channels.mean(axis=1), rate, SAMPLE_RATE)
    print(Transcriber(arguments.model)(samples, arguments.language))


if __name__ == "__main__":
    try:
        main()
    except (LoomError, OSError) as error:
        sys.exit(str(error))
