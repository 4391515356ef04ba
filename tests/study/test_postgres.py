"""Optuna's gRPC proxy, in front of PostgreSQL."""

import pytest
from nodes import Nodes
from postgres_server import grpc_proxy

pytestmark = pytest.mark.cluster


def test_nodes_share_a_study_through_the_grpc_proxy_and_wait_for_its_database(lab, postgres):
    pytest.importorskip("grpc")
    pytest.importorskip("optuna", "4.2")
    source = """
def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    if trial.number < 4:
        meet(trial, 4)
        Path("ready").touch()
        until("go" if NODE == "b" else "never")
    trial.report(x, 0)
    return x
"""
    with grpc_proxy(postgres.url) as (address, _):
        nodes = Nodes(lab, address)
        nodes.write(source)
        doomed, other = (nodes.start(n, "--total-trials", 12, "--cpu-slots", 2) for n in "ab")
        lab.wait_for_file("ready")
        doomed.process.kill()
        with postgres.stopped():
            (lab.path / "go").touch()
            other.wait_to_say("Waiting for storage")
        other.finish()
    trials = lab.study(postgres.url).trials
    assert sorted(t.state.name for t in trials) == ["COMPLETE"] * 12 + ["FAIL"] * 2
    assert len({trial.params["x"] for trial in trials}) == 12
