from collections import Counter

import pytest

pytestmark = pytest.mark.extended
ROUTES = [
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/generate",
    "/v1/audio/speech",
    "/v1/audio/transcriptions",
    "/v1/models/{model}",
]


def cheap(case, known, plausible):
    """Bounds a request's work. A plausible one also loses the names that would have it refused at the door."""
    body = case.body
    if not isinstance(body, dict):
        return
    if plausible:
        case.body = body = {key: value for key, value in body.items() if key in known and key != "model"}
    for key in ("max_tokens", "max_completion_tokens", "n"):
        if isinstance(body.get(key), int | float | str) and body[key] not in (0, 1):
            body[key] = 2
    if "max_tokens" in known and body.get("max_tokens") is None:
        body["max_tokens"] = 2


@pytest.mark.parametrize("path", ROUTES)
def test_schemathesis_finds_no_server_error(server, http, path):
    import hypothesis
    import schemathesis

    description = http.get("/openapi.json").json()
    [(method, described)] = description["paths"][path].items()
    operation = schemathesis.openapi.from_dict(description)[path][method]
    known = set()
    for content in described.get("requestBody", {}).get("content", {}).values():
        name = content["schema"]["$ref"].rpartition("/")[2]
        known |= set(description["components"]["schemas"][name]["properties"])
    cases = hypothesis.strategies.one_of(operation.as_strategy(mode) for mode in schemathesis.GenerationMode)
    statuses = Counter()

    @hypothesis.seed(5)
    @hypothesis.settings(
        max_examples=40,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases)
    def send(case):
        for plausible in (False, True):
            cheap(case, known, plausible)
            response = case.call(base_url=server.url, timeout=120)
            statuses[response.status_code] += 1
            assert response.status_code < 500, (case.body, response.text)
            if response.status_code >= 400:
                assert response.json()["error"]["message"]

    send()
    print(path, dict(statuses))
    assert statuses.total() >= 40
