"""Stands in for CUDA graphs on a CPU, where a replay runs the captured function again."""

from dataclasses import replace

import torch

from omnistage.stages.kernels import DEFINITIONS
from omnistage.stages.llm.graphs import Graphs


class Rerun(Graphs):
    def __init__(self, run, sizes, prepare):
        self.sizes, self.replay = sizes, run


def attend_framed(queries, cache, pages, scale):
    """As the kernels do: only the singles and the tiles, whatever the batch was at capture."""
    out = torch.full_like(queries, torch.nan)
    for first, count in [(token, 1) for token in range(pages.singles)] + pages.tiles.view(-1, 2).tolist():
        own, names = slice(first, first + count), ["lengths", "table_starts"] + ["firsts"] * (pages.firsts is not None)
        part = replace(pages, runs=[count] * bool(count), **{name: getattr(pages, name)[own] for name in names})
        out[own] = DEFINITIONS.attend(queries[own], cache, part, scale)
    return out
