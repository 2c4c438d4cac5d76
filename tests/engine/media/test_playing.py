"""Pictures and videos that a player shows, although their headers are wrong or a part is damaged."""

import base64
import io
import random
import time
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from engine.errors import RequestError
from engine.media.fetch import Fetcher
from engine.media.pictures import Picture
from engine.media.pyav import open_media, upright
from engine.media.video import open_video
from tests.engine.media.mock import web
from tests.vision import encoded, picture

VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"


def grey(level):
    return Image.new("RGB", (64, 48), (level,) * 3)


def levels(frames):
    return [float(np.mean(frame)) for frame in frames]


def recording(seconds, container, codec, claimed_rate):
    """A frame at each of these times, lighter by 10 for every second."""
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, claimed_rate)
        stream.width, stream.height, stream.pix_fmt = 64, 48, "yuv420p"
        tick = Fraction(1, claimed_rate if container in ("h264", "avi") else 1000)
        stream.codec_context.time_base = tick
        packets = []
        for second in seconds:
            frame = av.VideoFrame.from_image(grey(round(20 + 10 * second)))
            frame.pts, frame.time_base = round(second / tick), tick
            packets += stream.encode(frame)
        output.mux(packets + stream.encode())
    return file.getvalue()


def seen_frames(server, video):
    result = server.engine.generate(VIDEO, {"max_new_tokens": 1}, video_data=video)
    return result["meta_info"]["media"][0]["frames"]


def jittery(count, rate):
    jitter = random.Random(0)
    return [0, *(index / rate + jitter.uniform(-0.01, 0.01) for index in range(1, count))]


@pytest.mark.parametrize(
    ("seconds", "container", "codec", "claimed_rate", "expected"),
    [
        (jittery(300, 30), "webm", "libvpx", 1000, 20),
        ([index / 5 for index in range(100)], "matroska", "libx264", 30, 40),
        ([index / 5 for index in range(100)], "mp4", "libx264", 30, 40),
        ([index / 5 for index in range(100)], "h264", "libx264", 5, 40),
        ([index / 5 for index in range(100)], "avi", "mpeg4", 30, 40),
    ],
    ids=["a browser's WebM", "Matroska", "MP4", "raw H.264", "AVI"],
)
def test_two_frames_for_each_second_played(seeing_server, seconds, container, codec, claimed_rate, expected):
    assert seen_frames(seeing_server, recording(seconds, container, codec, claimed_rate)) == expected


def test_a_burst_of_frames_gets_only_its_share_of_the_time():
    seconds = [index / 90 for index in range(90)] + list(range(1, 11))
    video = open_video(recording(seconds, "matroska", "libx264", 30))
    indices = [round(second * video.rate) for second in (2.5, 5.5, 8.5)]
    assert levels(video.decode(indices)) == pytest.approx([40, 70, 100], abs=3)


@pytest.mark.parametrize(("container", "codec"), [("mp4", "libx264"), ("webm", "libvpx")])
def test_a_damaged_packet_is_left_out(seeing_server, container, codec):
    data = recording([index / 10 for index in range(60)], container, codec, 10)
    with av.open(io.BytesIO(data)) as clean:
        packet = bytes(list(clean.demux(video=0))[30])
    start = data.rindex(packet)
    data = data[:start] + b"\xff" * len(packet) + data[start + len(packet) :]
    with pytest.raises(av.FFmpegError), av.open(io.BytesIO(data)) as strict:
        list(strict.decode(video=0))
    assert seen_frames(seeing_server, data) == 12
    assert levels(open_video(data).decode([0, 20])) == pytest.approx([20, 40], abs=3)


def stills(frames, parameters=""):
    listing = ",".join(base64.b64encode(encoded(frame, "JPEG")).decode() for frame in frames)
    return f"data:video/jpeg{parameters};base64,{listing}"


def test_a_list_of_jpegs_is_a_video(seeing_server):
    frames = [grey(level) for level in (10, 60, 110, 160)]
    assert seen_frames(seeing_server, stills(frames)) == 4
    assert seen_frames(seeing_server, stills(frames * 4, ";fps=4")) == 8
    assert levels(open_video(stills(frames).encode()).decode([0, 3])) == pytest.approx([10, 160], abs=1)
    for bad, words in ((stills(frames[:3]) + ",AAAA", "frame 4 of 4"), (stills(frames, ";fps=nan"), "its fps")):
        with pytest.raises(RequestError, match=words):
            seen_frames(seeing_server, bad)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"Exif\0\0not a TIFF header", b"Exif\0\0II*\0\x08"])
def test_unreadable_exif_is_ignored(kind, exif):
    image = picture(96, 64)
    clean, spoilt = (Picture(encoded(image, kind, dpi=(72, 72), **extra)) for extra in ({}, {"exif": exif}))
    assert spoilt.decode(96).tobytes() == clean.decode(96).tobytes()


def test_a_camera_address_points_to_watch(seeing_server):
    content = [{"type": "image_url", "image_url": {"url": "rtsp://admin:secret@127.0.0.1/live"}}]
    response = seeing_server.http.post(
        "/v1/chat/completions", json={"messages": [{"role": "user", "content": content}]}
    )
    assert response.status_code == 400 and "toolkit watch" in response.text and "secret" not in response.text
    with web() as camera, pytest.raises(RequestError, match="toolkit watch"):
        Fetcher(hosts=["127.0.0.1"]).read(f"{camera.url}/drip-mjpeg", 1000, time.monotonic() + 30)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_lies_on_white(mode):
    image = Image.new("RGBA", (32, 16), (0, 0, 0, 0))
    image.paste((0, 0, 0, 255), (0, 0, 16, 16))
    image.convert(mode).save(file := io.BytesIO(), "PNG")
    with open_media(io.BytesIO(file.getvalue())) as container:
        shown = upright(next(container.decode(video=0)))
    assert (shown.getpixel((2, 2)), shown.getpixel((30, 2))) == ((0, 0, 0), (255, 255, 255))
