"""One name means one thing."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_no_two_public_classes_share_a_name():
    files = defaultdict(list)
    for file in [*ROOT.glob("stages/**/*.py"), *ROOT.glob("cluster/**/*.py")]:
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                files[node.name].append(str(file.relative_to(ROOT)))
    assert "Pipeline" in files
    assert {name: found for name, found in files.items() if len(found) > 1} == {}
