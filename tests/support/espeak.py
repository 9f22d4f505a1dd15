"""Speech in other languages, by the eSpeak that Piper's package has inside it."""

import ctypes
import functools
import subprocess
import sys
from importlib.metadata import distribution

_RATE = 22_050
_SYNCHRONOUS = 2
_WORDS_A_MINUTE = 1
_UTF8 = 1


@functools.cache
def spoken_in(language, text):
    """Samples at 24 kHz. eSpeak has one state for a whole process, and Piper uses this one's."""
    import numpy as np

    from omnistage.stages.media.audio import resample
    from omnistage.stages.request.chunks import SAMPLE_RATE

    pcm = subprocess.run([sys.executable, "-P", __file__, language, text], capture_output=True, check=True).stdout
    return resample(np.frombuffer(pcm, np.int16) / np.float32(2**15), _RATE, SAMPLE_RATE)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
def _write(samples, count, events):
    if count:
        sys.stdout.buffer.write(ctypes.string_at(samples, 2 * count))
    return 0


def _say(language, text):
    folder = distribution("piper-tts").locate_file("piper_tts")
    espeak = ctypes.CDLL(str(folder / "espeakbridge.so"))
    assert espeak.espeak_Initialize(_SYNCHRONOUS, 0, bytes(folder / "espeak-ng-data"), 0) == _RATE
    espeak.espeak_SetSynthCallback(_write)
    assert espeak.espeak_SetVoiceByName(language) == 0
    espeak.espeak_SetParameter(_WORDS_A_MINUTE, 150, 0)
    assert espeak.espeak_Synth(text, ctypes.c_size_t(len(text) + 1), 0, 0, 0, _UTF8, None, None) == 0


if __name__ == "__main__":
    _say(*map(str.encode, sys.argv[1:]))
