"""`make soak`. Its name keeps it out of the ordinary runs."""

import pytest
from ops import fakes
from ops.rig import environment, fake_server
from ops.soak import soak

from support.server import serving

pytestmark = pytest.mark.timeout(7200)
VICTIMS = ["Stage[vision", "Stage[thinker", "Stage[talker"]


def test_stand_in_runners(tmp_path):
    with fake_server(fakes.write_deployment(tmp_path)) as server:
        soak(server, 2000, VICTIMS, growth_mb=20)


def test_the_default_pipeline(tmp_path):
    with serving(tmp_path, env=environment()) as server:
        soak(server, 2000, VICTIMS, growth_mb=64)
