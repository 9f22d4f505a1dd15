"""`omnistage batch`: a folder of documents or a file of requests in, a line for each out."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer

from omnistage.cluster import terminal
from omnistage.cluster.batch.conveyor import Conveyor, RunProgress
from omnistage.cluster.batch.folder import Folder, Question
from omnistage.cluster.batch.ledger import Ledger, Source
from omnistage.cluster.batch.readers import Readers
from omnistage.cluster.batch.request_lines import BrokenLinesError, RequestLines
from omnistage.cluster.batch.results import Results, Tally
from omnistage.cluster.batch.senders import Send
from omnistage.cluster.cli import batch_progress
from omnistage.cluster.cli.batch_targets import Deployed, RemoteServer
from omnistage.cluster.cli.options import Address, Dtype, Model, Tp
from omnistage.cluster.cli.overrides import overrides_of
from omnistage.cluster.plan.blueprint import draw_up
from omnistage.stages.documents import read_document
from omnistage.stages.errors import InputError, StageError, quoted
from omnistage.stages.options import Sampling, parse_options

_PATIENCE_S = 600  # time for a stage or a server to load again
_GO_ON = "The same command goes on from here."


def batch(
    context: typer.Context,
    input: Annotated[Path, typer.Option(help="A folder of media, or a JSONL file in OpenAI's batch format.")],
    out: Annotated[Path, typer.Option(help="The JSONL file of results. A job goes on from what it holds.")],
    model: Model = None,
    prompt: Annotated[str | None, typer.Option(help="The question about each file of the folder.")] = None,
    schema: Annotated[Path | None, typer.Option(help="Answer in JSON that fits this JSON Schema file.")] = None,
    per_page: Annotated[bool, typer.Option("--per-page", help="Ask about each page alone.")] = False,
    detail: Annotated[
        Literal["auto", "low", "high"] | None, typer.Option(help="Of pictures. Default: low on a CPU, high on a GPU.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Cut each answer off at this many tokens.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the checkpoint's own.")] = None,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Ask again what failed before.")] = False,
    concurrency: Annotated[
        int | None,
        typer.Option(
            min=1, help="Requests in flight. Default: twice the LLM's places, or on CPUs 128 at most; 64 with --url."
        ),
    ] = None,
    url: Annotated[str | None, typer.Option(help="Send the job to this running server, at low priority.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="OMNISTAGE_API_KEY", help="For --url.")] = None,
    address: Address = None,
    dtype: Dtype = None,
    tp: Tp = None,
) -> None:
    """Read a folder of documents, or answer a file of requests. It goes on where it stopped."""
    sampling = {"max_tokens": max_tokens, "temperature": temperature}
    sampling = {key: value for key, value in sampling.items() if value is not None}
    parse_options(Sampling, sampling)
    if not (input.is_dir() or input.is_file()):
        raise InputError(f"--input is {str(input)!r}, which is neither a folder nor a file")
    if input.is_file() and (prompt is not None or schema or per_page or detail or sampling):
        raise InputError(
            "--input is a file, so it must hold requests with their own prompts and options; or name a folder"
        )
    if input.is_dir() and prompt is None:
        raise InputError("a folder needs --prompt; give --prompt '' for a model that takes none")
    question = Question(prompt or "", read_document(schema) if schema else None, per_page, detail or "auto", sampling)
    overrides = overrides_of(context)
    if url and (address or dtype or tp or overrides):
        raise InputError(
            "--url uses the server as it runs, so it cannot go with --address or the flags of a deployment"
        )
    target: RemoteServer | Deployed
    if url:
        target = RemoteServer(url, api_key, model)
    else:
        target = Deployed(draw_up(model, dtype=dtype, tp=tp, opt_in=True, overrides=overrides), address, out)
    with (
        _source(input, question, target, out) as source,
        contextlib.closing(Results(out, target.identity, source)) as results,
        contextlib.closing(Ledger()) as ledger,
    ):
        _survey(input, source, ledger)
        results.go_on(ledger, retry_failed)
        _finish(source, ledger, results, target, concurrency, out)


@contextlib.contextmanager
def _source(input: Path, question: Question, target: RemoteServer | Deployed, out: Path) -> Iterator[Source]:
    if input.is_dir():
        with contextlib.closing(Readers(target.limits)) as readers:
            yield Folder(input, question, target.name, readers, out)
        return
    try:
        file = input.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {str(input)!r}: {error.strerror}") from None
    with file:
        yield RequestLines(file)


def _survey(input: Path, source: Source, ledger: Ledger) -> None:
    with terminal.progress() as progress:
        progress(f"Looking through {input}")
        try:
            source.survey(ledger)
        except BrokenLinesError as error:
            raise InputError(
                f"{str(input)!r} is not in OpenAI's batch format, so nothing was asked.\n{error}"
            ) from None
    if isinstance(source, Folder) and source.passed_over:
        terminal.errors.print(
            f"Files that are no picture, PDF, clip or recording are left out: {source.passed_over:,}, "
            f"such as {quoted(source.first_passed_over, 300)}"
        )
    if not ledger.count:
        raise InputError(f"there is nothing to answer in {str(input)!r}")


def _finish(
    source: Source, ledger: Ledger, results: Results, target: RemoteServer | Deployed, window: int | None, out: Path
) -> None:
    (left, pages), tally = ledger.left(), results.tally
    total = left + (before := tally.answered + tally.failed)
    if before and left:
        terminal.errors.print(f"Going on: {before:,} of {total:,} are in {out} already")

    async def work(send: Send) -> None:
        progress, began = RunProgress(), time.monotonic()
        showing = asyncio.create_task(batch_progress.show(progress, tally, pages, source.unit))
        try:
            with contextlib.closing(Conveyor(window or target.window, _PATIENCE_S)) as conveyor:
                await conveyor.run(ledger.pending(), source, send, results, progress)
        finally:
            showing.cancel()
            await asyncio.wait([showing])
        seconds = time.monotonic() - began
        terminal.errors.print(f"{pages:,} {source.unit} in {seconds:,.1f} s: {pages / seconds:,.2f} {source.unit}/s")

    try:
        if left:
            target.run(work, ledger.needs())
    except KeyboardInterrupt:
        terminal.errors.print(f"Stopped. {_GO_ON}")
        raise typer.Exit(130) from None
    except StageError as error:
        raise StageError(f"{error}. {_GO_ON}") from None
    finally:
        _summarise(tally, total, out)
    if tally.failed:
        raise typer.Exit(1)


def _summarise(tally: Tally, total: int, out: Path) -> None:
    if tally.cut_off:
        terminal.errors.print(f"Answers that were cut off at the token limit: {tally.cut_off:,}")
    if tally.failed:
        terminal.errors.print(f"The first failure is {tally.first_failure}\n--retry-failed asks the failed ones again.")
    left = total - tally.answered - tally.failed
    print(f"{tally.answered:,} of {total:,} answered, {tally.failed:,} failed{f', {left:,} left' * bool(left)}: {out}")
