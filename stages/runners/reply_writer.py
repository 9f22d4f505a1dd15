"""Turns the engine's outputs for one request into chunks on the backbone's ports."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from omnistage.stages.host.deadlines import PlaybackBuffer
from omnistage.stages.host.runner import Job
from omnistage.stages.llm.engine.request import Outputs, Request, RequestOutput
from omnistage.stages.llm.sampling.logprobs import Logprobs, SampledLogprobs
from omnistage.stages.llm.sampling.repetition import RepetitionDetector
from omnistage.stages.llm.speculation.prediction import PredictionDrafter
from omnistage.stages.prompts.constraints import GrammarConstraint
from omnistage.stages.prompts.reader import ReplyReader
from omnistage.stages.prompts.reply_text import ReplyText
from omnistage.stages.prompts.vocabulary import Vocabulary
from omnistage.stages.request.chunks import CUT_OFF, Alternatives, Text, Token, ToolCall, Usage
from omnistage.stages.runners.spoken_tokens import HIDDEN_PORT, IDS_PORT, DecodedToken, SpokenTokens


class ReplyWriter:
    """One `Text` for each of the engine's reports. Tokens that follow a stop string are dropped."""

    request: Request
    repetition: RepetitionDetector | None = None

    def __init__(
        self,
        job: Job,
        text: ReplyText,
        vocabulary: Vocabulary,
        reader: ReplyReader | None = None,
        grammar: GrammarConstraint | None = None,
    ) -> None:
        self.num_written = 0  # tokens
        self.playback = PlaybackBuffer(job.meta.has_listener)
        self.first_spoken = 0  # the token at which `playback` began
        self._job = job
        self._text = text
        self._vocabulary = vocabulary
        self._reader = reader
        self._grammar = grammar
        self._spoken = SpokenTokens(job) if job.ports & {IDS_PORT, HIDDEN_PORT} else None
        self.videos = tuple(outputs[0].seen for outputs in job.value("image", ()) if outputs[0].seen)
        self._pooled: Any = 0
        self._num_reasoning = 0  # tokens
        self._finish_reason: str | None = None
        self._limit_reason = "length"  # if its last token is no end token
        # Of the chunk in hand.
        self._reasoning = ""
        self._calls: tuple[ToolCall, ...] = ()

    def __call__(self, output: RequestOutput) -> None:
        try:
            self._write(self._up_to_repetition(output))
        except Exception as error:
            self._job.fail(error)
        self.request.closed |= self._job.ending is not None

    def _up_to_repetition(self, output: RequestOutput) -> RequestOutput:
        request = self.request
        length = self.repetition.find(request.token_ids) if self.repetition else None
        if not (self.repetition and length):
            return output
        self._limit_reason = self.repetition.finish_reason
        return RequestOutput(
            output.token_ids[: length - request.prompt_length - self.num_written], output.outputs, True
        )

    def _write(self, output: RequestOutput) -> None:
        token_ids = output.token_ids
        logprobs = self._send_outputs(output.outputs) if output.outputs else ()
        if not (token_ids or output.last):
            return
        is_first = not self.num_written
        self._reasoning = ""
        self._calls = ()
        content, count = self._push_plain(output)
        while count < len(token_ids) and not self._finish_reason:
            count += 1
            content += self._push(token_ids[count - 1], output.last and count == len(token_ids))
        if not token_ids:
            content = self._read("", "length")
        if self._grammar and token_ids and count == len(token_ids):
            self._grammar.check()
        if self._spoken:
            self._spoken.end_prompt()
            self._spoken.release(*self._content_span())
        reason = self._finish_reason
        usage = self._usage() if reason else None
        text = Text(content, tuple(token_ids[:count]), logprobs[:count], reason, usage, self._reasoning, self._calls)
        if reason:
            text = replace(text, hit_stop_string=self._text.stopped)
        elif is_first:
            text = replace(text, usage_so_far=self._usage())
        self._job.emit("text", text)
        if reason:
            self._job.emit("pooled", np.asarray(self._pooled))
            self._job.finish()

    def _push_plain(self, output: RequestOutput) -> tuple[str, int]:
        """The content and the count of the tokens, if none needs a look of its own. Only the last can end the reply."""
        token_ids = output.token_ids
        if len(token_ids) < 2 or self._reader or self._spoken:
            return "", 0
        if output.last or token_ids[-1] in self.request.end_tokens:
            token_ids = token_ids[:-1]
        content = self._text.push_together(token_ids)
        if content is None:
            return "", 0
        self.num_written += len(token_ids)
        return content, len(token_ids)

    def _push(self, token_id: int, is_last: bool) -> str:
        """The content that is now certain."""
        text = self._text
        self.num_written += 1
        if token_id in self.request.end_tokens:
            return self._read("", "stop")
        start = text.decoded if self._spoken else 0
        piece = text.push(token_id)
        reason = "stop" if text.stopped else self._limit_reason if is_last else None
        # As in transformers the talker does not get the last token, unless that would leave nothing to say.
        if self._spoken and (reason not in CUT_OFF or self.num_written == 1):
            self._spoken.undecided.append(DecodedToken(token_id, start, text.decoded, piece))
        return self._read(piece, reason) if reason or self._reader else piece

    def _read(self, piece: str, reason: str | None) -> str:
        """Takes the thought and the tool calls out of it."""
        self._finish_reason = reason
        if reason:
            piece += self._text.flush()
        reader = self._reader
        if not reader:
            return piece
        was_thinking = reader.thought.thinking
        content, reasoning, calls = reader.push(piece, last=bool(reason))
        self._reasoning += reasoning
        self._calls += calls
        if was_thinking and not reader.thought.thinking:  # only now does the listener's wait begin to end
            self.playback = PlaybackBuffer(self.playback.has_listener)
            self.first_spoken = self.num_written
        if was_thinking or reader.thought.thinking:
            self._num_reasoning = self.num_written
        elif reader.thought.done and not self._grammar:
            self._text.tags = {}
        if reason == "stop" and reader.calls.count:
            self._finish_reason = "tool_calls"
        return content

    def _usage(self) -> Usage:
        request = self.request
        usage = Usage(
            request.prompt_length, self.num_written, request.num_cached or 0, self._num_reasoning, videos=self.videos
        )
        if not isinstance(request.drafter, PredictionDrafter):
            return usage
        accepted = min(request.num_accepted, self.num_written)  # the reply may end within a draft
        return replace(usage, accepted_prediction_tokens=accepted, rejected_prediction_tokens=request.num_rejected)

    def _content_span(self) -> tuple[int, float]:
        """Where the content starts, and how far it is certain. With nothing held back, so is a token with no text."""
        text = self._text
        reader = self._reader
        if reader and not reader.said:
            return 0, 0
        start = reader.skipped if reader else 0
        stop = reader.skipped + reader.said if reader else text.released
        return start, math.inf if stop == text.decoded and not text.stopped else stop

    def _send_outputs(self, outputs: Outputs) -> tuple[Token, ...]:
        """Returns the new tokens' logprobs, which travel with the text."""
        logprobs = list[Token]()
        for kind, value in outputs:
            match kind:
                case "logprobs":
                    logprobs += self._tokens(value)
                case "logits":
                    self._job.emit("logits", value.numpy())
                case "hidden":
                    self._job.emit("last_hidden_state", value.numpy())
                case "pooled":
                    self._pooled += value.numpy()
                case "prompt_logprobs":
                    self._job.emit("prompt_logprobs", tuple(self._tokens(value)))
                case "talker_hidden" | "talker_media_hidden" if self._spoken:
                    self._spoken.add_hidden(value)
        return tuple(logprobs)

    def _tokens(self, logprobs: Logprobs | SampledLogprobs) -> list[Token]:
        spelt = self._vocabulary.spelling()
        tokens = []
        for own in logprobs.listed():
            top = Alternatives(tuple(map(spelt, own.top_token_ids)), tuple(own.top_logprobs))
            tokens.append(Token.of(spelt(own.token_id), own.logprob, top))
        return tokens
