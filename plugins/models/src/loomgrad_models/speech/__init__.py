"""Speech to text with Whisper."""

from loomgrad_models.speech.spectrogram import SAMPLE_RATE, log_mel_spectrogram
from loomgrad_models.speech.transcriber import Transcriber
from loomgrad_models.speech.whisper import Whisper, WhisperConfig

__all__ = ["SAMPLE_RATE", "Transcriber", "Whisper", "WhisperConfig", "log_mel_spectrogram"]
