import subprocess
import sys


def test_planning_imports_no_model_of_transformers():
    """They would cost every command seconds, and its process over 100 MB."""
    code = (
        "import sys; from omnistage.cluster.plan.blueprint import draw_up; draw_up(None);"
        "print(*{'transformers.modeling_utils', 'torchvision'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
