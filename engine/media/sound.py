"""Turns a recording into the spectrogram that an audio tower takes, with PyAV."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.errors import RequestError
from engine.media.plans import MediaPlan, Pixels
from engine.media.video import open_container
from engine.scheduling.stages import RECORDINGS, Use, check_wanted, need
from engine.specs.vision import Form, Listening

MAX_BYTES = 32 << 20
RATE = 16_000
MIN_SECONDS = 0.1
MAX_SECONDS = 30
TOKENS = 188
"""Gemma3n's, for a recording of any length."""
WHISPER_HOP, WHISPER_STRIDE = 160, 2
"""The samples in a frame of its spectrogram, and the frames in a moment of its encoder."""
DECODING_BYTES = 48 << 20
"""For the longest recording: its samples, their windows and their spectra."""
MOST_DAMAGED_PACKETS = 4
"""In a row, which is about a tenth of a second. More would lose words unnoticed."""
RIFF_HEADER_BYTES = 8
LOUDEST = 16
"""Times full scale. Lossy codecs overshoot a little, but past this the samples are on some other scale."""
_CONTAINERS = "wav,w64,aiff,au,caf,mp3,aac,ac3,eac3,amr,flac,wv,ape,ogg,mov,matroska,asf,avi,flv,mpeg,mpegts"
"""Those that hold their own sound. Playlists and the like name other files."""


def plan_sound(data: bytes, listening: Listening | None) -> MediaPlan:
    """Its one piece is float32 [1, frames, bands, 1]."""
    need(DECODING_BYTES, Use("decoding it", "Send text or pictures.", lane=RECORDINGS))
    samples = _samples(data)
    return _for_whisper(samples[: RATE * MAX_SECONDS], listening) if listening else _for_gemma3n(samples)


def _for_gemma3n(samples: NDArray[np.float32]) -> MediaPlan:
    def cut() -> list[Pixels]:
        from transformers import Gemma3nAudioFeatureExtractor

        return [Gemma3nAudioFeatureExtractor()([samples])["input_features"][0][None, :, :, None]]

    return MediaPlan((0, 0), [Form(TOKENS)], "\n\n<start_of_audio>{0}<end_of_audio>\n\n", cut)


def _for_whisper(samples: NDArray[np.float32], listening: Listening) -> MediaPlan:
    """Worded for MiniCPM-o."""
    frames = math.ceil(len(samples) / WHISPER_HOP)
    tokens = math.ceil(frames / WHISPER_STRIDE) // listening.pool
    runs = math.ceil(tokens / (listening.run_tokens or tokens))

    def cut() -> list[Pixels]:
        from transformers import WhisperFeatureExtractor

        spectrogram = WhisperFeatureExtractor(listening.bands)(samples, sampling_rate=RATE)["input_features"][0]
        return [spectrogram.T[None, :frames, :, None].copy()]

    form = Form(tokens, runs, run_tokens=listening.run_tokens)
    return MediaPlan((0, 0), [form], "<|audio_start|>{0}<|audio_end|>" * runs, cut)


def _samples(data: bytes) -> NDArray[np.float32]:
    runs = []
    count = 0
    for run in sample_runs(data):
        runs.append(run)
        count += len(run)
        if count > RATE * (MAX_SECONDS + MIN_SECONDS):  # codecs pad a little
            raise RequestError(f"it is longer than {MAX_SECONDS} seconds. Send it in parts.")
    return np.concatenate(runs)


def sample_runs(data: bytes) -> Iterator[NDArray[np.float32]]:
    """In one channel, at RATE."""
    _refuse_joined_waves(data)
    count = 0
    with open_container(data, _CONTAINERS, "audio", "a recording such as WAV, MP3 or FLAC") as container:
        from av import AudioResampler

        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise RequestError("it has no sound that can be decoded.")
        resampler = AudioResampler("fltp", rate=RATE)
        for frame in chain(_frames(container), [None]):
            try:
                resampled = resampler.resample(frame)
            except ValueError as error:
                raise RequestError(f"its rate or its channels change on the way ({error}).") from error
            for run in resampled:
                count += run.samples
                yield _within_full_scale(run.to_ndarray().mean(0))
    if count < RATE * MIN_SECONDS:
        raise RequestError(f"it is shorter than {MIN_SECONDS} seconds.")


def _refuse_joined_waves(data: bytes) -> None:
    """A decoder stops where the first one says that it ends, and the words of the others would be lost."""
    end = RIFF_HEADER_BYTES + int.from_bytes(data[4:RIFF_HEADER_BYTES], "little")
    if data.startswith(b"RIFF") and data.startswith(b"RIFF", end):
        raise RequestError("it is several WAV files, one after another. Send each alone, or join them with ffmpeg.")


def _within_full_scale(samples: NDArray[np.float32]) -> NDArray[np.float32]:
    samples = np.nan_to_num(samples, posinf=1, neginf=-1)
    if (peak := np.abs(samples).max(initial=0)) > LOUDEST:
        raise RequestError(f"its samples reach {peak:.0f}, where full scale is 1. Save it as 16-bit integers.")
    return samples.clip(-1, 1)


def _frames(container: Any) -> Iterator[Any]:
    """Passes over a stray packet, such as the tag between joined MP3s or the last of a recording that was cut off."""
    from av import FFmpegError

    damaged = 0
    for packet in container.demux(audio=0):
        check_wanted()
        try:
            yield from packet.decode()
            damaged = 0
        except FFmpegError:
            damaged += 1
            if damaged > MOST_DAMAGED_PACKETS:
                raise
