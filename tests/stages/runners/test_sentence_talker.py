"""The order in which Piper and Kokoro say their jobs' sentences, with a stand-in voice and a simulated clock."""

from types import SimpleNamespace

import numpy as np
import pytest

from omnistage.stages import Job, StageError, Text
from omnistage.stages.host import deadlines, gpu_claims
from omnistage.stages.host.request_meta import RequestMeta
from omnistage.stages.host.runner import Defer
from omnistage.stages.request.chunks import SAMPLE_RATE
from omnistage.stages.runners import sentence_talker
from omnistage.stages.runners.sentence_talker import DECLARATION, SentenceTalker
from support.harness import run_all

SENTENCE = "This is one more sentence. "
SENTENCE_S = 3
WORK_S = 0.3


class Voice:
    espeak_voice = "en-us"
    times_words = False

    def __init__(self, fails_in=""):
        self.now = 100.0
        self.fails_in = fails_in

    def phonemize(self, text):
        if self.fails_in == "phonemize" and "bad" in text:
            raise RuntimeError("no phonemes")
        return list(text)

    def say(self, phonemes, speed):
        if self.fails_in == "say" and "bad" in "".join(phonemes):
            raise RuntimeError("no samples")
        self.now += WORK_S
        return np.zeros(SENTENCE_S * SAMPLE_RATE, np.float32), np.empty(0)


class Talker(SentenceTalker):
    declaration = DECLARATION


class Stage:
    def __init__(self, monkeypatch):
        self.voice = Voice()
        for module in (deadlines, gpu_claims, sentence_talker):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.voice.now))
        self.talker = Talker({"voice": self.voice})
        self.jobs = []
        self.outbox = []
        self.heard = {}  # for each job, when each of its sentences was ready

    def add(self, name, text, has_listener=True, ended=True):
        job = Job(name, ["text"], ["audio"], self.outbox, RequestMeta(has_listener=has_listener))
        job.inputs["text"].chunks.append(Text(text))
        job.inputs["text"].ended = ended
        self.talker.prepare(job)
        self.jobs.append(job)
        self.heard[name] = []
        return job

    def run(self, seconds):
        end = self.voice.now + seconds
        while self.voice.now < end:
            self.jobs = [job for job in self.jobs if not job.ending]
            more = self.talker.step(self.jobs)
            if not more or isinstance(more, Defer):
                self.voice.now += 0.005
            while self.outbox:
                self.heard[self.outbox.pop().job].append(self.voice.now)


@pytest.fixture
def stage(monkeypatch):
    return Stage(monkeypatch)


@pytest.mark.parametrize("has_listener", [True, False])
def test_a_long_reply_does_not_stall_while_newer_jobs_catch_up_with_it(stage, has_listener):
    began = stage.voice.now
    reply = stage.add("reply", SENTENCE + "And", ended=False)
    for number in range(1, 41):  # its LLM stays a sentence ahead of the player
        if number == 20:
            for name in "abc":
                stage.add(name, SENTENCE * 40, has_listener)
        reply.inputs["text"].chunks.append(Text(" this is the next. And"))
        stage.run(began + number * SENTENCE_S - stage.voice.now)
    first, *later = stage.heard["reply"]
    assert len(later) == 40
    assert all(ready <= first + number * SENTENCE_S for number, ready in enumerate(later, 1))
    assert all(len(stage.heard[name]) == 40 for name in "abc")


def test_a_newcomer_waits_for_at_most_one_sentence_of_all_the_files(stage):
    for number in range(16):
        stage.add(str(number), SENTENCE * 10, has_listener=False)
    stage.run(1)
    arrived = stage.voice.now
    stage.add("caller", SENTENCE)
    stage.run(1)
    assert stage.heard["caller"][0] - arrived < 2.5 * WORK_S


def test_a_short_file_overtakes_a_long_one_which_a_flood_of_them_cannot_starve(stage):
    stage.add("long", SENTENCE * 10, has_listener=False)
    stage.run(1)
    arrived = stage.voice.now
    for number in range(120):
        stage.add(str(number), SENTENCE, has_listener=False)
        stage.run(WORK_S / 2)
    assert stage.heard["0"][0] - arrived < 1.5 * WORK_S
    assert len(stage.heard["long"]) == 10


@pytest.mark.parametrize("fails_in", ["phonemize", "say"])
def test_a_sentence_that_cannot_be_said_fails_its_job_and_is_not_left_out(fails_in):
    texts = SENTENCE * 50, "This is a bad sentence. " + SENTENCE
    good, bad = run_all(Talker({"voice": Voice(fails_in)}), [({"text": Text(text)}, ["audio"]) for text in texts])
    assert isinstance(bad, StageError) and "RuntimeError" in str(bad)
    assert len(good["audio"]) == 50
