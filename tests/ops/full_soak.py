"""`make soak`. Its name keeps it out of the ordinary runs."""

import pytest
from ops.rig import environment
from ops.soak import soak

from support.server import serving


@pytest.mark.timeout(3600)
def test_two_thousand_requests_on_the_default_pipeline(tmp_path):
    with serving(tmp_path, env=environment()) as server:
        soak(server, 2000, ["Stage[vision", "Stage[thinker", "Stage[talker"], growth_mb=64)
