"""A job's progress: a bar on a terminal, and elsewhere a line now and then."""

import asyncio
import time
from collections import deque
from datetime import timedelta

from rich import progress as bars

from omnistage.cluster import terminal
from omnistage.cluster.batch.conveyor import RunProgress
from omnistage.cluster.batch.results import Tally

_TICK_S, _LINE_S, _RATE_S = 0.25, 10, 120


async def show(progress: RunProgress, tally: Tally, total: int, unit: str) -> None:
    """Until it is cancelled. The rate is that of the last two minutes."""
    words = bars.TextColumn("{task.description}", markup=False)
    bar = bars.Progress(bars.BarColumn(20), words, console=terminal.errors, auto_refresh=False, transient=True)
    task, printed = bar.add_task("", total=total), time.monotonic()
    marks = deque([(printed, 0)], int(_RATE_S / _TICK_S))
    try:
        while True:
            await asyncio.sleep(_TICK_S)
            marks.append((now := time.monotonic(), progress.pages))
            rate = (progress.pages - marks[0][1]) / (now - marks[0][0])
            left = timedelta(seconds=round((total - progress.pages) / rate)) if rate else "?"
            text = f"{progress.pages:,} of {total:,} {unit}, {rate:,.2f} {unit}/s, {left} left"
            text += f", {tally.failed:,} failed" * bool(tally.failed)
            text += f"; waiting: {progress.waiting}" * bool(progress.waiting)
            if terminal.errors.is_terminal:
                bar.start()
                bar.update(task, completed=progress.pages, description=text, refresh=True)
            elif now - printed >= _LINE_S:
                terminal.errors.print(text)
                printed = now
    finally:
        if terminal.errors.is_terminal:
            bar.stop()
