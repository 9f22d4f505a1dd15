"""The command in a process of its own: killed, out of disk, and with ten times the files."""

import contextlib
import functools
import json
import os
import random
import signal
import subprocess
import time
from collections import Counter

import psutil
import pytest

from support import fakes
from support.bulk import answers, jsonl, looks, sheet
from support.files import cat, paged, saved
from support.media import CAT, COFFEE
from support.rig import FAKE_OMNISTAGE, environment, still_running
from support.server import OMNISTAGE, eventually


def whole_lines(out):
    return out.read_bytes().split(b"\n")[:-1] if out.exists() else []


def stopped_at(command, out, lines, number, **options):
    """Sends its process group the signal once the file has so many lines, as a terminal would."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    as_in_a_terminal = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(command, process_group=0, preexec_fn=as_in_a_terminal, **pipes, **options) as process:
        while len(whole_lines(out)) < lines:
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.002)
        family = psutil.Process(process.pid).children(recursive=True)
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        printed = process.communicate()[0]
    eventually(lambda: not still_running(family))
    return process.returncode, printed


def scans(folder, count, pages):
    folder.mkdir()
    for number in range(count):
        sheets = [sheet(number * pages + page) for page in range(pages)]
        (folder / f"{number}.tif").write_bytes(paged(sheets, "TIFF"))


@pytest.mark.parametrize("kills", [2, pytest.param(15, marks=pytest.mark.extended)])
def test_after_kills_at_random_points_each_id_is_there_once(echo, tmp_path, kills):
    draw, out, folder = random.Random(kills), tmp_path / "out.jsonl", tmp_path / "scans"
    scans(folder, 10 * kills + 20, 3)
    expected = {f"{p.name}#page={n}": w for p in folder.iterdir() for n, w in enumerate(looks(p.read_bytes()), 1)}
    command = [*OMNISTAGE, "batch", "--input", folder, "--prompt", "", "--per-page", "--out", out, "--url", echo.url]
    command += ["--concurrency", "4", "--retry-failed"]
    echo.mind.pace_s, echo.mind.refused = 0.004, expected["0.tif#page=1"]  # so that each run also rewrites the file
    echo.mind.endless = expected["0.tif#page=2"]  # or a run might end before its signal comes
    asked_when_written = {}
    for number in [signal.SIGINT, *[signal.SIGKILL] * kills]:
        status, printed = stopped_at(
            command, out, min(len(whole_lines(out)) + draw.randint(1, 20), len(expected) - 1), number
        )
        assert status == -number or (status == 130 and "same command goes on" in printed and "Trace" not in printed), (
            printed
        )
        eventually(echo.is_idle)
        asked, written = Counter(echo.mind.asked), [json.loads(line) for line in whole_lines(out)]
        for word in (expected[each["custom_id"]] for each in written if not each["error"]):
            asked_when_written.setdefault(word, asked[word])
    echo.mind.refused = echo.mind.endless = "nothing"
    assert subprocess.run(command).returncode == 0
    assert answers(out.read_text()) == expected
    assert asked_when_written and asked_when_written.items() <= Counter(echo.mind.asked).items()


def test_a_full_disk_stops_it_between_lines(batch, echo, tmp_path):
    """A limit on the size of files fails a write just as a full disk does: after a part of it."""
    ids = [str(number) for number in range(40)]
    (tmp_path / "in.jsonl").write_text(jsonl(*ids))
    command = [*OMNISTAGE, "batch", "--input", "in.jsonl", "--out", batch.out, "--url", echo.url]
    done = subprocess.run(["sh", "-c", 'ulimit -f 8; exec "$@"', "sh", *command], capture_output=True, text=True)
    assert done.returncode == 1 and "cannot write 'out.jsonl'" in done.stderr and "Traceback" not in done.stderr
    assert 0 < len(kept := set(batch.answers())) < len(ids)
    eventually(echo.is_idle)
    echo.mind.asked.clear()
    assert (batch("in.jsonl").status, batch.answers()) == (0, {id: id for id in ids})
    assert set(echo.mind.asked) == set(ids) - kept


def cost(command, **options):
    """Processor seconds and the most memory, of the command and its readers. Ray's processes are left out.

    The pool replaces a reader that was once slow, so only the processes that live at one time count together.
    """
    seconds, peak = {}, 0
    with subprocess.Popen(command, **options) as process:
        own = psutil.Process(process.pid)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                living = [own, *(child for child in own.children(True) if "fork_server" in str(child.cmdline()))]
                seconds |= {each.pid: sum(each.cpu_times()[:2]) for each in living}
                peak = max(peak, sum(each.memory_info().rss for each in living))
            time.sleep(0.1)
    assert process.returncode == 0
    return sum(seconds.values()), peak / 2**20


@pytest.mark.extended
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("through", ["url", "ray"])
def test_with_ten_times_the_files_time_grows_tenfold_and_memory_does_not(echo, tmp_path, through):
    stages = {"vision": {"step_s": 0}, "thinker": {"step_s": 0, "finish_reason": "stop"}}
    deployment = fakes.write_deployment(tmp_path, stages=stages)
    target, costs = ["--url", echo.url] if through == "url" else [deployment], []
    for count in (2_000, 20_000):
        (folder := tmp_path / str(count)).mkdir()
        for number in range(count):
            (folder / f"{number}.png").write_bytes(saved(sheet(number)))
        job = "--input", folder, "--prompt", "Read.", "--detail", "low", "--out", (out := folder.with_suffix(".jsonl"))
        costs.append(cost([*FAKE_OMNISTAGE, "batch", *target, *job], env=environment()))
        assert len(answers(out.read_text())) == count
        print(f"{through}, {count} files: {costs[-1][0]:.1f} processor seconds, {costs[-1][1]:.0f} MB")
    (few_s, few_mb), (many_s, many_mb) = costs
    assert many_s < 12 * few_s and many_mb < few_mb + 20


@pytest.mark.extended
def test_on_a_cluster_a_killed_run_leaves_its_gpus_to_the_next(tmp_path):
    from ray.cluster_utils import Cluster

    from omnistage.cluster import ray_internals
    from omnistage.cluster.runtime import ray_cluster

    stages = {"vision": {"gpu": 0}, "thinker": {"gpu": 1, "replicas": 2, "step_s": 0.05, "finish_reason": "stop"}}
    deployment, out = fakes.write_deployment(tmp_path, stages=stages, placement_wait_s=20), tmp_path / "out.jsonl"
    (tmp_path / "scans").mkdir()
    for number in range(60):  # the stand-in's eye reads only PNG
        (tmp_path / "scans" / f"{number}.png").write_bytes(saved(sheet(number)))
    with ray_cluster.quiet_environment(tmp_path):
        cluster = Cluster(shutdown_at_exit=False)
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=2, num_gpus=1, include_dashboard=False)
            command = [*FAKE_OMNISTAGE, "batch", deployment, "--address", cluster.address, "--concurrency", "4"]
            command += ["--input", tmp_path / "scans", "--prompt", "Read.", "--detail", "low", "--out", out]
            assert stopped_at(command, out, 10, signal.SIGKILL, env=environment())[0] == -signal.SIGKILL
            assert subprocess.run(command, env=environment()).returncode == 0
        finally:
            cluster.shutdown()
            ray_internals.forget_cluster()
    assert len(answers(out.read_text())) == 60


@pytest.mark.extended
def test_the_default_pipeline_reads_a_folder_across_a_ctrl_c(tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    (folder / "cat.png").write_bytes(CAT.read_bytes())
    (folder / "coffee.png").write_bytes(COFFEE.read_bytes())
    (folder / "more.pdf").write_bytes(paged([cat((300, 200))] * 4, "PDF"))
    command = [*OMNISTAGE, "batch", "--input", folder, "--out", out := tmp_path / "out.jsonl", "--per-page"]
    command += ["--prompt", "What is this? Answer in one sentence.", "--max-tokens", "24", "--temperature", "0"]
    command += ["--concurrency", "1"]
    status, printed = stopped_at(command, out, 1, signal.SIGINT)
    assert status == 130 and "Traceback" not in printed and "listener" not in printed and "talker" not in printed
    assert subprocess.run(command).returncode == 0
    found = {id: text.lower() for id, text in answers(out.read_text()).items()}
    assert "coffee" in found.pop("coffee.png#page=1") and len(found) == 5 and all("cat" in t for t in found.values())
