"""What the talkers share whose voices say a sentence's phonemes in one pass."""

import re
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
from cachetools import LRUCache

from omnistage.stages.host.deadlines import DeadlineScheduler, PlaybackBuffer
from omnistage.stages.host.runner import Declaration, Defer, Input, Job, Runner
from omnistage.stages.prompts.speakable.english import grammars
from omnistage.stages.prompts.speakable.languages import VoiceChooser, VoicedSentence, identifier
from omnistage.stages.prompts.speakable.sentences import PAUSE_S, first_sentence, sentences
from omnistage.stages.prompts.speakable.spoken import as_spoken, language_code
from omnistage.stages.request.chunks import SAMPLE_RATE, Audio, GivenText, SpokenWord
from omnistage.stages.request.options import Style, parse_options
from omnistage.stages.speech.talking.alignment import word_spans

# A pass's time and memory grow faster than its length. This is about the longest sentence of prose.
_MAX_PHONEMES = 320
_PLAIN_WORD = re.compile("[a-z]+")
_KEPT_WORDS = 2**14
_LONGEST_KEPT_WORD = 24  # characters
DECLARATION = Declaration(
    name="",
    kind="iterative",
    ports={"audio": "audio"},
    inputs={"text": Input(("text",), mandatory=True), "voice": Input(("request",)), "style": Input(("request",))},
    batches=True,
    reads_model=False,
    style_fields=("speed", "language"),
)


class Voice(Protocol):
    espeak_voice: str
    times_words: bool

    def phonemize(self, text: str) -> list[str]: ...

    def say(self, phonemes: list[str], speed: float) -> tuple[np.ndarray, np.ndarray]:
        """Samples at 24 kHz. If it times words, also the second at which each phoneme begins, and the last ends."""


class _Word(NamedTuple):
    text: str
    said: int
    phonemes: range  # of its piece


class _Piece(NamedTuple):
    phonemes: list[str]
    words: list[_Word]  # that end in it


@dataclass
class _Speech:
    chooser: VoiceChooser
    speed: float
    playback: PlaybackBuffer  # with no listener, that of an imagined one
    unsaid: str = ""
    lines: deque[VoicedSentence] = field(default_factory=deque)  # whole sentences that wait for their turn
    voice: str = ""  # of the sentence under way
    pieces: deque[_Piece] = field(default_factory=deque)  # of the sentence under way
    pause: float = 0  # seconds before the next piece
    read: int = 0  # chunks
    said: int = 0  # samples
    characters: int = 0  # of the text, said so far


class SentenceTalker(Runner):
    def __init__(self, voices: Mapping[str, Voice], gpu_claims: str = "") -> None:
        self._voices = voices
        self._scheduler = DeadlineScheduler(gpu_claims)
        # Jobs with no listener wait as one, or a listener would wait for a sentence of each.
        self._unheard = PlaybackBuffer(has_listener=False)
        self._word_phonemes: LRUCache[tuple[str, str, str], list[str]] = LRUCache(_KEPT_WORDS)
        self.declaration = replace(self.declaration, voices=tuple(voices))
        self._languages = {name: language_code(voice.espeak_voice) for name, voice in voices.items()}
        identifier()  # loaded now, so that no request waits for it
        if "en" in self._languages.values():
            grammars()

    def prepare(self, job: Job) -> None:
        """A client's own text can be refused before any of it is said. An LLM's reply is already streaming."""
        style = parse_options(Style, job.value("style"))
        chooser = VoiceChooser(self._languages, job.value("voice", self.declaration.voices[0]))
        job.state = _Speech(chooser, style.speed, PlaybackBuffer(has_listener=True, first_chunk_s=0))
        text = job.value("text")
        if isinstance(text, GivenText):  # with an LLM's reply, `language` is that of the question, for the listener
            job.state.lines += chooser.whole(text.text, text.before, style.language)
            job.state.read = 1

    def step(self, jobs: list[Job]) -> bool | Defer:
        """Says one piece, for the job with the earliest deadline."""
        ready = [job for job in jobs if self._read(job)]
        if any(job.ending for job in jobs):
            return True  # so that their clients do not wait for another job's sentence
        work = {job: job.state.playback for job in ready if job.meta.has_listener}
        unheard = [job for job in ready if not job.meta.has_listener]
        if unheard:
            now = time.monotonic()
            work[min(unheard, key=lambda job: job.state.playback.deadline(now))] = self._unheard
        chosen = self._scheduler.choose(work)
        if not chosen:
            return bool(work) and self._scheduler.defer()
        job = chosen[0]
        speech: _Speech = job.state
        if not speech.pieces:
            self._begin(job)
        if speech.pieces:
            self._say(job)
            speech.playback.serve(speech.said / SAMPLE_RATE)
            work[job].serve()
        self._scheduler.release()
        return True

    def _read(self, job: Job) -> bool:
        """Whether it has a sentence to say. A job that has said its last is finished."""
        speech: _Speech = job.state
        if speech.pieces or speech.lines:
            return True
        stream = job.inputs["text"]
        speech.unsaid += "".join(chunk.text for chunk in stream.chunks[speech.read :])
        speech.read = len(stream.chunks)
        while not speech.lines and (length := first_sentence(speech.unsaid, stream.ended)):
            speech.lines += speech.chooser.add(speech.unsaid[:length])
            speech.unsaid = speech.unsaid[length:]
        if stream.ended and not speech.lines:
            speech.lines += speech.chooser.flush()
        if stream.ended and not speech.lines:
            if not speech.said and any(chunk.text.strip() for chunk in stream.chunks):
                job.emit("audio", Audio(_silence(PAUSE_S), speech.characters))  # a file with no samples won't play
            job.finish()
        return bool(speech.lines)

    def _begin(self, job: Job) -> None:
        """A line or a piece leaves its queue only once its work is done, since a step that raises is tried again."""
        speech: _Speech = job.state
        line = speech.lines[0]
        if line.refusal:
            job.emit("audio", Audio(_silence(0), speech.characters + len(line.text), unspoken=line.refusal))
        else:
            speech.pieces += self._pieces(speech, line, job.cache_salt)
            speech.voice = line.voice
            speech.pause = PAUSE_S / speech.speed if speech.said else 0
        speech.characters += len(line.text)
        speech.lines.popleft()

    def _pieces(self, speech: _Speech, line: VoicedSentence, cache_salt: str) -> list[_Piece]:
        voice = self._voices[line.voice]
        most = round(_MAX_PHONEMES * min(1, speech.speed))
        pieces = []
        for words in sentences(as_spoken(line.text, voice.espeak_voice)):
            cuts = _cut(voice.phonemize(words), most)
            pieces += [_Piece(phonemes, []) for phonemes in cuts if any(map(str.isalnum, phonemes))]
        if voice.times_words and pieces:
            written = list(re.finditer(r"\S+", line.text))
            alone = [self._said_alone(word[0], line.voice, cache_salt) for word in written]
            _find_words(written, alone, speech.characters, pieces)
        return pieces

    def _said_alone(self, word: str, voice_name: str, cache_salt: str) -> list[str]:
        """To normalise and phonemize every word anew would take about as long as a GPU takes to say them."""
        voice = self._voices[voice_name]
        key = (cache_salt, voice_name, word)
        phonemes = self._word_phonemes.get(key)
        if phonemes is None:
            phonemes = voice.phonemize(word if _PLAIN_WORD.fullmatch(word) else as_spoken(word, voice.espeak_voice))
            if len(word) <= _LONGEST_KEPT_WORD:
                self._word_phonemes[key] = phonemes
        return phonemes

    def _say(self, job: Job) -> None:
        speech: _Speech = job.state
        piece = speech.pieces[0]
        waveform, times = self._voices[speech.voice].say(piece.phonemes, speech.speed)
        speech.pieces.popleft()
        words = []
        for text, said, span in piece.words:
            start, end = (speech.pause + times[[span.start, span.stop]]).tolist()
            words.append(SpokenWord(text, start, end, said))
        samples = np.concatenate([_silence(speech.pause), waveform])
        speech.said += len(samples)
        speech.pause = PAUSE_S / speech.speed if piece.phonemes[-1] in ".!?" else 0
        job.emit("audio", Audio(samples, None if speech.pieces else speech.characters, words=tuple(words)))


def _find_words(written: list[re.Match[str]], alone: list[list[str]], before: int, pieces: list[_Piece]) -> None:
    """Gives each written word that is said to its piece. `before` counts the characters before the text."""
    whole = [phoneme for piece in pieces for phoneme in (*piece.phonemes, " ")]
    remaining = deque(pieces)
    first = 0
    for word, span in zip(written, word_spans(alone, whole)):
        while span.stop > first + len(remaining[0].phonemes):
            first += len(remaining.popleft().phonemes) + 1
        if span:
            own = range(max(0, span.start - first), span.stop - first)
            remaining[0].words.append(_Word(word[0], before + word.end(), own))


def _cut(phonemes: list[str], most: int) -> Iterator[list[str]]:
    """At a comma if there is one, or else between words. A number is far longer said than written."""
    while len(phonemes) > most:
        positions = range(most, most // 2, -1)
        cut = next((at for mark in ", " for at in positions if phonemes[at - 1] == mark), most)
        yield phonemes[:cut]
        phonemes = phonemes[cut:]
    yield phonemes


def _silence(seconds: float) -> np.ndarray:
    return np.zeros(round(seconds * SAMPLE_RATE), np.float32)
