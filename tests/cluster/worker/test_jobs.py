"""Stages that feed each other, in job tables with no Ray."""

import asyncio
import contextlib
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import ray.cloudpickle

from omnistage.cluster.requests.flow import Flow
from omnistage.cluster.telemetry.metrics import StageMeters
from omnistage.cluster.worker import jobs
from omnistage.cluster.worker.jobs import HostedStage, JobTable
from omnistage.cluster.worker.protocol import Assign, Delivery
from omnistage.cluster.worker.tensors import PackedTensor
from omnistage.stages import Declaration, Runner, StageError, Text, builtin_registry
from omnistage.stages.graph.routing import Hop
from omnistage.stages.host.messages import Cancel, Chunk, End, Finished, Open
from omnistage.stages.host.request_meta import RequestMeta
from support.hosted import LocalLinks

HOPS = [
    Hop("first", {"in": "request:messages"}, frozenset(["out"])),
    Hop("second", {"in": "first:out"}, frozenset(["out"])),
]


class Twice(Runner):
    declaration = Declaration(name="twice", batches=True, prepares=False)

    def __init__(self):
        self.opened = []

    def open(self, job):
        time.sleep(0.02)  # so that the second stage starts measurably later
        self.opened.append((job.id, list(job.inputs["in"].chunks)))

    def step(self, jobs):
        for job in jobs:
            for value in job.inputs["in"].take():
                job.emit("out", value + "a")
                job.emit("out", value + "b")
            if job.inputs["in"].exhausted:
                job.finish()


@contextlib.asynccontextmanager
async def two_stages():
    runners = {"first": Twice(), "second": Twice()}
    links = LocalLinks(runners)
    await until(lambda: links.of("first") and links.of("second"))
    [table] = {link.actor.table for link in links._links.values()}

    def start(wanted=("second:out",)):
        flow = Flow("request", HOPS, wanted, lambda ids: links.choose(ids, b""), RequestMeta(), 60, lambda flow: None)
        flow.start({"request:messages": "-"})
        return flow

    try:
        yield SimpleNamespace(start=start, table=table, links=links._links, **runners)
    finally:
        await links.close()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


def assign(request, serial):
    return Assign(Open(request, ("in",), frozenset(["out"])), serial, frozenset(["out"]), ())


def deliveries(request, serial):
    return [Delivery("client", serial, each) for each in (Chunk(request, "in", 0, request), End(request, "in"))]


async def finished(table):
    """The client's updates, up to the end of a job."""
    updates = []
    while not any(isinstance(each, Finished) for each in updates):
        updates += (await table.poll("client")).updates
    return updates


def has_jobs(table):
    return any(stage.jobs for stage in table.stages.values())


def feeds_through(rig, call):
    rig.links["second"].actor.feed = SimpleNamespace(remote=call)


@pytest.mark.parametrize("wanted", [["second:out"], ["first:out", "second:out"]])
def test_one_table_hosts_two_stages_of_a_request_and_the_pipeline_gets_only_what_it_wants(wanted):
    async def run():
        async with two_stages() as rig:
            flow = rig.start(wanted)
            outputs = [output async for output in flow]
            assert not has_jobs(rig.table) and await rig.table.active() == 0
            return outputs, flow.timeline

    outputs, timeline = asyncio.run(run())
    chunks = {"first:out": ["-a", "-b"], "second:out": ["-aa", "-ab", "-ba", "-bb"]}
    assert sorted(outputs) == [(name, value) for name in wanted for value in chunks[name]]
    assert [value for name, value in outputs if name == "second:out"] == chunks["second:out"]
    starts = {visit.stage: visit.start for visit in timeline}
    assert starts["first"] < starts["second"]


def test_a_job_begins_with_its_input_and_its_feeder_is_done_only_once_that_is_delivered():
    async def run():
        async with two_stages() as rig:
            called, let_through = asyncio.Event(), asyncio.Event()

            async def slowly(deliveries):
                called.set()
                await let_through.wait()
                await rig.table.feed(deliveries)

            feeds_through(rig, slowly)
            flow = rig.start()
            await called.wait()
            await until(lambda: not rig.table.stages["first"].active)
            await asyncio.sleep(0.05)
            assert (flow.timeline, rig.second.opened, await rig.table.active()) == ([], [], 0)
            let_through.set()
            assert len([output async for output in flow]) == 4

    asyncio.run(run())


def test_a_replica_that_cannot_be_fed_is_the_one_blamed():
    async def run():
        async with two_stages() as rig:

            async def refuse(deliveries):
                raise ConnectionError

            feeds_through(rig, refuse)
            with pytest.raises(StageError, match="stage 'second' died"), rig.start() as flow:
                await anext(flow)
            assert flow.record.culprit == "second"
            await until(lambda: not has_jobs(rig.table))
            feeds_through(rig, rig.table.feed)
            assert len([output async for output in rig.start()]) == 4

    asyncio.run(run())


def test_chunks_that_overtake_their_job_wait_for_it_and_those_of_an_ended_job_are_let_go():
    async def run():
        async with two_stages() as rig:
            table = rig.table
            await table.attach("client", "second")
            await table.submit("client", [assign("cancelled", 1), Cancel("cancelled")])
            await table.feed(deliveries("cancelled", 1) + deliveries("early", 2))
            assert list(table._clients["client"].early) == [2]
            await table.submit("client", [assign("early", 2)])
            updates = await finished(table)
            assert [each.value for each in updates[:-1]] == ["earlya", "earlyb"]
            assert rig.second.opened == [("early", ["early"])]
            assert not has_jobs(table) and not table._clients["client"].early

    asyncio.run(run())


def test_a_lost_tensor_fails_its_own_job_and_keeps_no_other_waiting():
    async def run():
        async with two_stages() as rig:
            table, ref = rig.table, asyncio.Future()
            await table.attach("client", "second")
            await table.submit("client", [assign("unlucky", 1), assign("other", 2)])
            rows = Delivery("client", 1, Chunk("unlucky", "in", 0, PackedTensor(ref, "float32", (2, 2))))
            await table.feed([rows, Delivery("client", 1, End("unlucky", "in")), *deliveries("other", 2)])
            assert (await finished(table))[-1][:2] == ("other", "done")
            ref.set_exception(OSError())
            [lost] = await finished(table)
            assert (lost.job, str(lost.error)) == ("unlucky", "its input 'in' was lost: OSError")
            assert [request for request, _ in rig.second.opened] == ["other"] and not table._behind_fetch

    asyncio.run(run())


def test_a_pipeline_that_stalls_does_not_take_the_stages_for_lost(monkeypatch):
    monkeypatch.setattr("omnistage.cluster.requests.links._SILENCE_S", 2)

    async def run():
        async with two_stages() as rig:
            flow = rig.start()
            time.sleep(2.5)  # noqa: ASYNC251
            assert len([output async for output in flow]) == 4

    asyncio.run(run())


def test_what_a_pipeline_learns_of_a_runner_names_none_of_the_modules_that_import_torch():
    async def attach(declaration):
        table = JobTable(None)
        table.stages["stage"] = SimpleNamespace(host=SimpleNamespace(runner=SimpleNamespace(declaration=declaration)))
        table.settled.set()
        return await table.attach("client", "stage")

    registry = builtin_registry()
    sent = ray.cloudpickle.dumps([asyncio.run(attach(registry.find(name).declaration)) for name in registry.names()])
    program = "import pickle, sys; print(len(pickle.load(sys.stdin.buffer)), 'torch' in sys.modules)"
    told = subprocess.run([sys.executable, "-c", program], input=sent, capture_output=True, check=True).stdout
    assert told.decode().split() == [str(len(registry.names())), "False"]


def test_no_token_waits_for_a_poll_however_many_streams_there_are():
    async def run():
        table = JobTable(None)
        runner = SimpleNamespace(declaration=Twice.declaration)
        table.stages["stage"] = HostedStage(SimpleNamespace(runner=runner, post=list), StageMeters())
        table.settled.set()
        await table.attach("client", "stage")
        await table.submit("client", [each for n in range(256) for each in (assign(str(n), 1), End(str(n), "in"))])
        table.on_events("stage", [Chunk("0", "out", 1, Text("b"))])
        assert table._clients["client"].filled.is_set()
        reply = await table.poll("client")
        assert ([chunk.value.text for chunk in reply.updates], reply.load) == (["b"], 256)

    asyncio.run(run())


def test_a_pause_between_writes_ends_with_the_request():
    async def run():
        async with two_stages() as rig, asyncio.timeout(30):
            await (flow := rig.start()).pause(3600)
            assert flow.ending == "done"

    asyncio.run(run())


def test_a_pipeline_that_stalls_loses_its_jobs_but_does_not_take_the_stage_for_dead(monkeypatch):
    async def stall():
        async with two_stages() as stages:
            monkeypatch.setattr(stages.second, "step", lambda jobs: None)
            flow = stages.start()
            await until(lambda: stages.second.opened)
            monkeypatch.setattr(jobs, "_LEASE_S", 0)
            await stages.table.drop_silent_clients()
            monkeypatch.undo()
            with pytest.raises(StageError, match="the server's own process stalled"):
                await anext(flow)
            await until(lambda: not any(link.host.active for link in stages.links.values()))
            assert all(link.declaration for link in stages.links.values())
            assert len([output async for output in stages.start()]) == 4

    asyncio.run(stall())
