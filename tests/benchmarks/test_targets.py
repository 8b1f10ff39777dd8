from xml.etree import ElementTree

import pytest

from benchmarks import chart, report
from benchmarks.targets import verdicts


def figures(per_second, median_ms, p99_ms):
    return {"per_second": per_second, "median_ms": median_ms, "p99_ms": p99_ms}


@pytest.fixture
def result():
    return {
        "servers": {
            "shapeserve": figures(180, 6, 300),
            "shapeserve-v2": figures(200, 9, 200),
            "mosec": figures(160, 10, 400),
            "fastapi": figures(100, 8, 100),
        },
        "limit": {"per_second": 225, "config": {"workers": 2, "threads": 1, "batch": 16}},
        "disqualified": [],
        "method": {"cores": 2, "seconds": 2, "repeats": 3, "flags": [], "versions": {}},
    }


def outcomes(workload, result):
    return [(v.measure, v.against, v.ratios, v.met) for v in verdicts(workload, result)]


def test_each_measure_has_its_own_rival_and_both_routes_must_meet_the_target(result):
    assert outcomes("text", result) == [
        ("Throughput", "mosec", (1.125, 1.25), True),
        ("Median latency", "fastapi", (0.75, 1.125), False),
        ("p99 under load", "mosec", (0.75, 0.5), True),
        ("Throughput", "limit", (0.8, 200 / 225), False),
        ("Throughput", "shapeserve-v2", (0.9,), False),
    ]


def test_a_target_is_missed_when_one_of_our_routes_has_no_figures(result):
    del result["servers"]["shapeserve"]

    assert not any(verdict.met for verdict in verdicts("text", result))


def test_no_target_is_met_against_no_peer(result):
    del result["servers"]["mosec"], result["servers"]["fastapi"]

    assert [(v.against, v.met) for v in verdicts("tiny", result)[:3]] == [(None, False)] * 3


def test_a_disqualified_configuration_is_reported_and_is_no_rival(result):
    result["servers"]["mosec"] = {"median_ms": 10}
    result["disqualified"] = [{"server": "mosec", "config": "batch 16", "reason": "wrong answer"}]

    tables = report.markdown({"mlp": result})
    drawing = ElementTree.fromstring(chart.svg({"mlp": result}, report.TITLES))

    assert outcomes("mlp", result)[0] == ("Throughput", "fastapi", (1.8, 2.0), True)
    assert "| mosec | none / 10.0 |" in tables
    assert "- mlp: mosec (batch 16): wrong answer" in tables
    assert "disqualified" in drawing.itertext()
