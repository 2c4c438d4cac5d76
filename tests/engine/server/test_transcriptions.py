"""whisper-tiny, through the `openai` client, writes what it does in transformers."""

import io
import os
import shutil
import struct
import subprocess
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

import toolkit
from engine.api import Engine, EngineConfig
from engine.errors import RequestError
from engine.media.sound import RATE, sample_runs
from engine.media.spectrogram import Spectrogram
from engine.text.subtitles import Cue, srt, vtt
from tests.conftest import model_folder
from tests.serving import running, wait_until

av = pytest.importorskip("av")
pytestmark = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")

ROUTE = "/v1/audio/transcriptions"
ORDER = "Please open the door, and turn on the light."
GERMAN = "Guten Morgen. Ich habe heute keine Zeit."
STORY = [
    "The weather is very good today.",
    "We are going to the station in the morning.",
    "My brother is waiting for the train.",
    "There are seven people in the house.",
    "Thank you very much for your help.",
]


def speak(text, voice="en-us"):
    command = ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text]
    return subprocess.run(command, capture_output=True, check=True).stdout


def samples_of(recording):
    return np.concatenate(list(sample_runs(recording)))


def wav(samples):
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())
    return data.getvalue()


def story():
    """Each sentence begins 8 seconds after the last."""
    sentences = (samples_of(speak(sentence)) for sentence in STORY)
    return wav(np.concatenate([np.pad(each, (0, 8 * RATE - len(each))) for each in sentences])[: 36 * RATE])


def encoded(recording, container_format, codec):
    with av.open(io.BytesIO(recording)) as source, av.open(data := io.BytesIO(), "w", container_format) as target:
        stream = target.add_stream(codec, rate=48_000)
        for frame in [*source.decode(audio=0), None]:
            target.mux(stream.encode(frame))
    return data.getvalue()


def their_features(recording):
    samples = samples_of(recording)
    whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
    return WhisperFeatureExtractor()(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features


@pytest.fixture(scope="module")
def folder():
    return model_folder("openai/whisper-tiny")


@pytest.fixture(scope="module")
def theirs(folder):
    """Gives each segment's tokens, without the timestamp that opens a segment that was cut off."""
    model = WhisperForConditionalGeneration.from_pretrained(folder)
    first_time = model.generation_config.no_timestamps_token_id + 1

    def segments(recording, **options):
        whole = model.generate(their_features(recording), return_timestamps=True, return_segments=True, **options)
        each = [segment["tokens"].tolist() for segment in whole["segments"][0]]
        return [tokens[:-1] if min(tokens[-2:]) >= first_time else tokens for tokens in each]

    return segments


@pytest.fixture(scope="module")
def served(folder):
    with toolkit.start_engine(folder, "cpu") as engine, running(engine) as served:
        yield served
        wait_until(lambda: served.info("used_requests_bytes") == 0)


def transcribe(served, recording, response_format="verbose_json", **options):
    create = served.openai.audio.transcriptions.create
    return create(model="whisper-1", file=("speech", recording), response_format=response_format, **options)


def tokens_of(transcript):
    return [segment.tokens for segment in transcript.segments]


def test_the_spectrogram_is_transformers():
    for recording, start in ((speak(ORDER), 0), (story(), 2000)):
        expected = their_features(recording)[0].T[start : start + 3000].numpy()
        window = Spectrogram(recording, 80, 3000).window(start)
        np.testing.assert_allclose(window[: len(expected)], expected, atol=1e-3)
        assert not window[len(expected) :].any()


@pytest.mark.slow
def test_two_clients_at_once_get_transformers_tokens_and_a_long_recording_its_times(served, theirs):
    recordings = [story(), speak(GERMAN, "de")]
    with ThreadPoolExecutor() as pool:
        long, german = pool.map(lambda recording: transcribe(served, recording), recordings)
    assert [tokens_of(long), tokens_of(german)] == [theirs(recording) for recording in recordings]
    assert (long.language, long.duration, german.language) == ("en", 36, "de")
    last = long.segments[-1]
    assert "very much" in last.text and last.seek > 0 and 24 < last.start < 33 and 33 < last.end <= 36


def test_a_given_language_and_a_prompt(served, theirs):
    tokenizer, recording = served.engine.tokenizer, speak(ORDER)
    prompt_ids = torch.tensor(tokenizer.encode("<|startofprev|> ROBOT, LISTEN.", add_special_tokens=False))
    transcript = transcribe(served, recording, language="en-GB", prompt="ROBOT, LISTEN.")
    assert tokens_of(transcript) == theirs(recording, language="en", prompt_ids=prompt_ids)


def test_every_form_of_reply_from_several_containers(served):
    recording = speak(ORDER)
    assert "open the door" in transcribe(served, encoded(recording, "webm", "libopus"), "json").text
    assert "open the door" in transcribe(served, encoded(recording, "mp4", "aac"), "text")
    assert transcribe(served, encoded(recording, "aiff", "pcm_s16be"), "srt").startswith("1\n00:00:00,000 --> 00:00:0")
    assert transcribe(served, recording, "vtt").startswith("WEBVTT\n\n00:00:00.000 --> 00:00:0")


@pytest.mark.parametrize(
    ("container", "codec", "change", "share"),
    [
        ("mp3", "libmp3lame", lambda data: data + data, 2),
        ("mp3", "libmp3lame", lambda data: data + bytes(2000), 1),
        ("adts", "aac", lambda data: data[:-3], 1),
        ("flac", "flac", lambda data: data[:-3], 1),
    ],
    ids=["joined", "padded", "cut AAC", "cut FLAC"],
)
def test_a_stray_packet_is_passed_over(container, codec, change, share):
    whole = encoded(speak(ORDER), container, codec)
    assert len(samples_of(change(whole))) == pytest.approx(share * len(samples_of(whole)), abs=RATE / 5)


def test_damage_that_would_lose_words_is_refused():
    whole = encoded(speak(ORDER), "mp4", "aac")
    with pytest.raises(RequestError, match="damaged"):
        samples_of(whole[:5000] + b"\xff" * 5000 + whole[10_000:])


def test_joined_waves_are_refused():
    one = wav(samples_of(speak(ORDER)))
    with pytest.raises(RequestError, match="several WAV files"):
        samples_of(one + one)


def test_floats_at_the_scale_of_integers_are_refused():
    def float_wav(samples):
        header = struct.pack("<4sI4s4sIHHIIHH4sI", *fields, b"data", samples.nbytes)
        return header + samples.astype("<f4").tobytes()

    speech = samples_of(speak(ORDER))
    fields = (b"RIFF", 36 + speech.nbytes, b"WAVE", b"fmt ", 16, 3, 1, RATE, 4 * RATE, 4, 32)
    np.testing.assert_array_equal(samples_of(float_wav(speech)), speech)
    with pytest.raises(RequestError, match="full scale is 1"):
        samples_of(float_wav(speech * 32767))


def test_silence_has_no_words(served):
    assert transcribe(served, wav(np.zeros(RATE))).segments == []


def test_noise_before_the_first_word_neither_speaks_nor_chooses_the_language(served):
    noise = np.random.default_rng(0).normal(0, 0.003, 31 * RATE)
    transcript = transcribe(served, wav(np.concatenate([noise, samples_of(speak(GERMAN, "de"))])))
    assert (transcript.language, transcript.text) == ("de", GERMAN)


def test_speech_that_repeats_itself_is_kept_though_the_model_doubts_that_it_is_speech(served, monkeypatch):
    """The scores are whisper-tiny's for half a minute of numbered sentences about the weather."""
    transcriber = served.engine.transcriber
    write, scores = transcriber._write, {"avg_logprob": -0.26, "compression_ratio": 2.82, "no_speech_prob": 0.74}
    monkeypatch.setattr(transcriber, "_write", lambda *arguments: write(*arguments)._replace(**scores))
    assert "open the door" in transcribe(served, speak(ORDER)).text


def test_words_stay_words_in_subtitles():
    cues = [Cue(59.9996, 3725.5, " a <b>\n\n& c.")]
    assert srt(cues) == "1\n00:01:00,000 --> 01:02:05,500\na <b> & c.\n\n"
    assert vtt(cues) == "WEBVTT\n\n00:01:00.000 --> 01:02:05.500\na &lt;b&gt; &amp; c.\n\n"


@pytest.mark.parametrize(
    ("recording", "options", "cause"),
    [
        (b"", {}, "file is missing or empty"),
        (b"plain words", {}, "The recording in file: it is damaged, or not a recording"),
        (wav(np.zeros(100)), {}, "shorter than 0.1 seconds"),
        (b"x", {"language": "klingon"}, "one of: af, am"),
        (b"x", {"response_format": "diarized_json"}, "response_format"),
        (b"x", {"temperature": 7}, "temperature"),
        (b"x", {"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        (b"x", {"stream": True}, "stream is not supported"),
        (b"x", {"prompt": "a" * 20_000}, "prompt is over"),
        (b"x", {"extra_body": {"languages": ["de"]}}, "languages is not supported"),
        (b"x", {"extra_body": {"keywords": ["Orin"]}}, "keywords is not supported"),
    ],
    ids=range(11),
)
def test_bad_requests(served, recording, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        transcribe(served, recording, **options)


def test_bodies_that_are_no_forms(served):
    broken = {"content": b"nonsense", "headers": {"content-type": "multipart/form-data; boundary=x"}}
    for body in ({}, {"json": {"file": "x"}}, broken):
        response = served.http.post(ROUTE, **body)
        assert (response.status_code, "multipart/form-data" in response.text) == (400, True)


def test_a_recording_too_long_for_the_pool_is_refused(served, monkeypatch):
    monkeypatch.setattr("engine.scheduling.gate.Gate.largest", 56 << 20)
    with pytest.raises(openai.BadRequestError, match="Send it in parts"):
        transcribe(served, wav(np.zeros(70 * RATE)))


def test_each_kind_of_model_refuses_the_others_work(served, server):
    assert f"Use {ROUTE}" in served.http.post("/generate", json={"text": "a"}).text
    with pytest.raises(openai.BadRequestError, match=f"Use {ROUTE}"):
        served.openai.chat.completions.create(model="m", messages=[{"role": "user", "content": "a"}])
    with pytest.raises(openai.BadRequestError, match="Serve a Whisper model"):
        transcribe(server, b"x")


def assert_kernels_write_their_words(settings, folder, theirs):
    """In 16 bits a timestamp may move by a step, so only the words are compared."""
    recording = speak(ORDER)
    with Engine(EngineConfig(folder, **settings | {"dtype": "float16"})) as engine:
        ours = tokens_of(engine.transcriber.transcribe(recording))
    assert [tokens[1:-1] for tokens in ours] == [tokens[1:-1] for tokens in theirs(recording)]


@pytest.mark.gpu
def test_our_kernels_write_transformers_words(gpu_runtime, folder, theirs):
    assert_kernels_write_their_words(gpu_runtime, folder, theirs)


@pytest.mark.skipif(not os.environ.get("OUTPOST_TEST_EMULATED_WHISPER"), reason="set OUTPOST_TEST_EMULATED_WHISPER=1")
@pytest.mark.timeout(3600)
def test_so_they_do_on_the_emulator(emulated_gpu, folder, theirs):
    assert_kernels_write_their_words(emulated_gpu, folder, theirs)
