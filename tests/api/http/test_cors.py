import pytest

from shapeserve import Settings, errors
from tests.support.graphs import identity
from tests.support.server import Server, folder_of

PAGE, ALLOWED = "https://app.example", "access-control-allow-origin"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = folder_of(tmp_path_factory.mktemp("models"), m=identity())
    with Server(
        folder, "--cors-origin", "HTTPS://App.Example:443/", "--admin-key", "key"
    ) as server:
        yield server


def preflight(server, method, path, origin=PAGE):
    asked = {"access-control-request-method": method, "access-control-request-headers": "x-a"}
    return server.options(path, headers={"origin": origin} | asked).headers


def test_a_listed_origin_may_run_models_and_read_their_errors(server):
    assert preflight(server, "POST", "/v1/embeddings")["access-control-allow-headers"] == "x-a"
    for inputs, status in ([1], 200), ("a", 400):
        reply = server.post("/predict", json={"inputs": inputs}, headers={"origin": PAGE})
        assert (reply.status_code, reply.headers[ALLOWED]) == (status, PAGE)
    assert server.get("/models/m", headers={"origin": PAGE}).headers[ALLOWED] == PAGE


def test_no_other_origin_may(server):
    for origin in "https://app.example.evil.example", "http://app.example", "null":
        assert ALLOWED not in preflight(server, "POST", "/predict", origin)
        reply = server.post("/predict", json={"inputs": [1]}, headers={"origin": origin})
        assert (ALLOWED in reply.headers, reply.headers["vary"]) == (False, "origin")


def test_no_route_that_needs_the_admin_key_is_opened(server):
    closed = 0
    for template, methods in server.get("/openapi.json").json()["paths"].items():
        path = template.replace("{id}", "m").replace("{version}", "1")
        for method in map(str.upper, methods):
            reply = server.request(method, path, headers={"origin": PAGE})
            if reply.status_code == 401:
                closed += 1
                assert ALLOWED not in {*reply.headers, *preflight(server, method, path)}, path

    assert closed > 15


@pytest.mark.parametrize("origin", ["app.example", "https://app.example/page", "https://*.example"])
def test_what_is_no_origin_stops_the_start(origin):
    with pytest.raises(errors.InvalidSettings, match="is not an origin"):
        Settings(path=".", cors_origin=origin)
