"""The graphs and deployments that ship in the wheel."""

from pathlib import Path

GRAPHS = Path(__file__).parent / "graphs"
DEPLOYMENTS = Path(__file__).parent / "deployments"
SHAPES = Path(__file__).parent / "shapes"  # real models' dimensions, for benchmarks on random weights
