"""Pictures and sounds saved in many ways, and the chat parts that carry them."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image

from support.media import CAT


def cat(size=(120, 80)):
    return Image.open(CAT).convert("RGB").resize(size)


def saved(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def paged(pictures, format):
    return saved(pictures[0], format, save_all=True, append_images=[picture.copy() for picture in pictures[1:]])


def exif_orientation(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


def png_that_declares(width, height):
    data = saved(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def recorded(samples, container="wav", codec="pcm_s16le", rate=24_000, layout="mono", source_rate=24_000, **options):
    """Every channel gets the same samples."""
    import av  # a machine that runs only the GPU tests may lack it

    channels = len(av.AudioLayout(layout).channels)
    frame = av.AudioFrame.from_ndarray(np.repeat(samples.astype(np.float32), channels)[None], "flt", layout)
    frame.sample_rate, frame.pts = source_rate, 0
    file = io.BytesIO()
    with av.open(file, "w", container, container_options=options) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def browser_recording(samples):
    """WebM with no length in its header, as MediaRecorder writes it."""
    return recorded(samples, "webm", "libopus", 48_000, live="1")


def flac_that_declares(hours):
    data = bytearray(recorded(np.zeros(2400), "flac", "flac"))
    data[22:26] = (hours * 3600 * 24_000).to_bytes(4)
    return bytes(data)


def b64(data):
    return base64.b64encode(data).decode()


def picture_part(data, kind="image/png", **options):
    return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{b64(data)}", **options}}


def file_part(data):
    return {"type": "file", "file": {"filename": "scan.pdf", "file_data": f"data:application/pdf;base64,{b64(data)}"}}


def sound_part(data, format="wav"):
    return {"type": "input_audio", "input_audio": {"data": b64(data), "format": format}}


def user(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]
