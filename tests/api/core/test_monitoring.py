import json
import time

from shapeserve.serving.metrics.shared import Metrics
from tests.support.crowd import on_every_worker, together
from tests.support.graphs import scale
from tests.support.server import eventually, folder_of


def test_every_worker_reports_the_counts_of_all(serve, tmp_path):
    odd = 'a"b\\'
    server = serve(folder_of(tmp_path, m=scale(2), **{odd: b"broken"}), "--workers", 2)

    together(lambda i: server.predict("m", [[1], [2]] if i % 4 else [1]), range(40))
    server.predict("made-up", [[1]])

    eventually(lambda: server.metric("requests_total") == 41)
    # A worker counts a request after its reply, so the other may be asked in between.
    eventually(lambda: len({r.text for r in on_every_worker(server, "GET", "/metrics")}) == 1)
    assert server.metric("requests_total", model="m", outcome="ok") == 30
    assert server.metric("requests_total", model="m", outcome="shape_mismatch") == 10
    assert server.metric("requests_total", model="", outcome="not_found") == 1
    assert server.metric("request_seconds_count", model="m") == 40
    assert server.metric("queue_seconds_count", model="m") == 30
    assert server.metric("batch_size_sum", model="m") == 60
    assert server.metric("model_state", model=odd, state="failed") == 1

    [stats] = server.get("/v2/models/m/stats").json()["model_stats"]
    spent, sizes = stats["inference_stats"], stats["batch_stats"]
    assert (stats["name"], stats["version"], stats["inference_count"]) == ("m", "1", 60)
    assert [spent[kind]["count"] for kind in ("success", "fail", "queue")] == [30, 10, 30]
    assert spent["success"]["ns"] > spent["queue"]["ns"] > 0
    assert sum(size["batch_size"] * size["compute_infer"]["count"] for size in sizes) == 60
    assert abs(stats["last_inference"] / 1000 - time.time()) < 600
    assert {
        "# TYPE nv_inference_count counter",
        'nv_inference_count{model="m",version="1"} 60.0',
        f'nv_inference_exec_count{{model="m",version="1"}} {stats["execution_count"]}.0',
        'nv_inference_request_success{model="m",version="1"} 30.0',
        'nv_inference_request_failure{model="m",reason="OTHER",version="1"} 10.0',
        'nv_inference_pending_request_count{model="m",version="1"} 0.0',
    } <= set(server.get("/metrics").text.splitlines())


def test_versions_never_use_up_the_meters_or_lose_a_models_counts():
    metrics = Metrics()
    loaded = metrics.meter("m", "1")

    for version in range(2, 10_000):
        metrics.meter("m", str(version)).answered("ok", 0.5)
    loaded.answered("ok", 0.5)

    by_version = metrics.counts().statistics("m")
    assert by_version["m", "1"].succeeded == by_version["m", "9999"].succeeded == (1, 0.5)
    requests = next(metrics.counts().families({"m": "ready"}))
    assert [(s.labels["model"], s.value) for s in requests.samples] == [("m", 9999)]


def test_json_logs_carry_request_ids_and_no_data(serve, tmp_path):
    server = serve(folder_of(tmp_path, m=scale(2)), "--log-format=json", "--access-log")

    given = server.post("/predict", json={"inputs": [[1]]}, headers={"x-request-id": "mine-1"})
    made = server.post("/predict", json={"inputs": [["private"]]}, headers={"x-request-id": "a b"})

    eventually(lambda: made.headers["x-request-id"] in server.log)
    events = {event.get("request_id"): event for event in map(json.loads, server.log.splitlines())}
    assert given.headers["x-request-id"] == "mine-1"
    assert (events["mine-1"]["status"], events["mine-1"]["model"]) == (200, "m")
    assert events[made.headers["x-request-id"]]["outcome"] == "invalid_value"
    assert "private" not in server.log


def test_a_callers_text_cannot_forge_a_log_line(serve, tmp_path):
    server = serve(tmp_path)

    server.get("/a%0Aforged%1B[2J")

    eventually(lambda: r"/a\nforged\x1b[2J" in server.log)


def test_a_long_id_keeps_its_counts(serve, tmp_path):
    name = "m" + "é" * 150
    server = serve(folder_of(tmp_path, m=scale(2)) / "m.onnx", "--name", name)

    assert server.predict(name, [[0] * 4]).is_success

    assert server.metric("requests_total", model=name) == 1
