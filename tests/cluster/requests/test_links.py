"""The choice among a stage's replicas, which needs no Ray."""

import asyncio

import pytest

from omnistage.cluster.cli.serve import exposure_warning
from omnistage.cluster.requests.links import Link, Links
from omnistage.cluster.runtime.endpoint import Http
from omnistage.stages import Declaration
from omnistage.stages.errors import UnavailableError


def links_to(kind, names):
    async def unconnected():
        links = Links("")
        await links.close()
        return links

    links = asyncio.run(unconnected())
    for name in names:
        links._links[name] = link = Link(f"stage:{name}", None, links._has_staying_replica)
        link.declaration = Declaration(name="runner", kind=kind)
    return links


def choose(links, key):
    return links.choose(["stage"], key)["stage"]


def test_every_pipeline_sends_a_prefix_to_the_same_replica_until_it_is_overloaded():
    one, other = links_to("autoregressive", "abc"), links_to("autoregressive", "cba")
    keys = [bytes([number]) for number in range(30)]
    homes = [choose(one, key).name for key in keys]
    assert homes == [choose(other, key).name for key in keys]
    assert len(set(homes)) == 3
    home = choose(one, b"key")
    home.load = 4
    assert choose(one, b"key") is home
    home.load = 5
    assert choose(one, b"key") is not home


def test_a_stage_with_no_prefixes_takes_the_least_loaded():
    links = links_to("engine", "ab")
    (first := choose(links, b"key")).load = 1
    assert choose(links, b"key") is not first


def test_a_draining_replica_is_the_last_resort():
    links = links_to("engine", "ab")
    draining, staying = links.of("stage")
    draining.draining, staying.load = True, 100
    assert choose(links, b"") is staying
    staying.declaration = None
    assert choose(links, b"") is draining
    draining.declaration = None
    with pytest.raises(UnavailableError, match="stage 'stage' has no replica"):
        choose(links, b"")


@pytest.mark.parametrize(
    ("host", "key", "warns"),
    [("127.0.0.1", None, False), ("::1", None, False), ("localhost", None, False), ("0.0.0.0", "key", False)]
    + [(host, None, True) for host in ("0.0.0.0", "::", "192.0.2.1", "some-host")],
)
def test_listening_beyond_loopback_without_a_key_is_warned_of(host, key, warns):
    assert bool(exposure_warning(Http(host, 8000, key))) == warns


def test_a_request_stays_in_the_actor_that_holds_its_prefix():
    links = links_to("autoregressive", "abc")
    for name in "abc":
        links._links[f"eye:{name}"] = link = Link(f"eye:{name}", None, links._has_staying_replica)
        link.declaration, link.load = Declaration(name="runner", kind="engine"), "abc".index(name)
    for key in (bytes([number]) for number in range(30)):
        chosen = links.choose(["eye", "stage"], key)
        assert chosen["eye"].replica == chosen["stage"].replica == choose(links, key).replica
