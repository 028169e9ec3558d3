"""The commands, against a running mesh."""

import json
import subprocess

import pytest

from benchmarks.mesh import COMMAND
from tests import tiny


@pytest.fixture
def run(mesh, monkeypatch, tmp_path):
    for name, value in {"URL": mesh.url + "/v1/", "API_KEY": "api-secret", "ADMIN_KEY": "admin-secret"}.items():
        monkeypatch.setenv(f"EMBERMESH_{name}", value)

    def command(*arguments, status=0, typed=""):
        done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, input=typed, cwd=tmp_path)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done.stderr if status else done.stdout

    return command


def test_models_are_added_listed_and_removed(run, tmp_path):
    tiny.save(tiny.build("opt"), tmp_path / "my model")
    name = "team/[b]ü?#1"
    assert "512 tokens" in run("models", "add", f"{name}=my model")
    assert name in run("models", "list")
    run("models", "remove", name)
    assert name not in run("models", "list")
    assert "not registered" in run("models", "remove", name, status=1)
    assert "absent" in run("models", "add", "./absent", status=1)


def test_status_shows_workers_tiers_and_the_last_cold_start(run, mesh, client):
    mesh.evict("tiny", "ssd")
    client.completions.create(model="tiny", prompt="hello")
    row = next(line for line in run("status").splitlines() if line.startswith("tiny "))
    assert all(part in row for part in ("device", "100%", "ssd", "first token"))
    status = json.loads(run("status", "--json"))
    assert status["controller"]["pid"] and {"id", "role", "node", "pid", "running"} <= set(status["workers"][0])
    assert "admin key" in run("status", "--admin-key", "wrong", status=1)


def test_chat_answers_each_line(run):
    one = run("chat", "tiny", "--temperature", "0", "--max-tokens", "20", typed="hello\n")
    two = run("chat", "tiny", "--temperature", "0", "--max-tokens", "20", typed="hello\n\nagain\n")
    assert one.strip() and two.startswith(one) and two != one
    assert "not registered" in run("chat", "absent", status=1)


def test_bench_reports_percentiles_and_throughput(run, mesh):
    arguments = (
        "bench",
        mesh.url,
        "--model",
        "tiny",
        "--requests",
        "6",
        "--output-tokens",
        "10",
        "--max-token-id",
        "250",
    )
    report = json.loads(run(*arguments, "--json"))
    assert report["output_tokens_per_s"] * report["seconds"] == pytest.approx(60)
    assert 0 < report["first_token_ms"]["p50"] <= report["first_token_ms"]["p99"]
    assert "per token" in run(*arguments)


def test_serve_refuses_what_cannot_work(run, mesh, monkeypatch, tmp_path):
    port = mesh.url.rsplit(":", 1)[1]
    assert "Another mesh" in run("serve", "--home", str(mesh.home), status=1)
    assert "--port" in run("serve", "--home", "fresh", "--port", port, status=1)
    assert "dtype" in run("serve", "--dtype", "int8", status=1)
    monkeypatch.delenv("EMBERMESH_ADMIN_KEY")
    assert "--admin-key" in run("serve", "--host", "0.0.0.0", status=1)
