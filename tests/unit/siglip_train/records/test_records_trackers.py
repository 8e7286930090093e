"""A real MLflow store, W&B offline, and clients and servers that misbehave."""

import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from importlib.util import find_spec

import pytest
from filelock import FileLock

from siglip_eval.core.config import Config, load_config
from siglip_eval.core.errors import InputError
from siglip_train.records.config import TrackConfig
from siglip_train.records.metrics_logger import MetricsLogger
from tests.unit.siglip_train.records.test_records_journal import (
    eval_record,
    event_record,
    read_records,
    step_record,
)

CONFIG = {"model": "tiny", "phases": [{"recipe": {"lr": 0.001}}]}

# Notes every call, and misbehaves in the one that FAILURE names.
FAKE_WANDB = """
import os, pathlib, time
def record_call(call_name, note=""):
    with pathlib.Path(__file__).with_name("calls").open("a") as calls:
        print(f"{call_name} {note}".strip(), file=calls)
    failing_call, _, mode = os.environ.get("FAILURE", "").partition(":")
    if failing_call == call_name:
        exec({"raise": "1 / 0", "hang": "time.sleep(600)", "crash": "os._exit(9)",
              "missing": "import no_such_client"}[mode])
class Run:
    id = "fake"
    def define_metric(self, *_, **__): pass
    def log(self, row, **_): record_call("log", row["step"])
    def finish(self, exit_code): record_call("finish", exit_code)
def init(**_):
    record_call("start")
    return Run()
Settings = dict
record_call("import")
"""


def skip_unless_installed(package):
    return pytest.mark.skipif(find_spec(package) is None, reason=f"{package} is not installed")


@pytest.fixture(autouse=True)
def private_trackers(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Replace wandb with the fake, and return a function that lists its calls."""
    directory = tmp_path / "fake"
    directory.mkdir()
    (directory / "wandb.py").write_text(FAKE_WANDB)
    (directory / "calls").touch()
    monkeypatch.syspath_prepend(directory)
    return lambda: (directory / "calls").read_text().splitlines()


def open_logger(directory, step=0, **track):
    return MetricsLogger(directory, TrackConfig(**track), run_id="abc", step=step, config=CONFIG)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def interrupted_run(tmp_path, capsys, caplog):
    """Saves at step 2, fails at step 3, and resumes to step 4."""

    def run_and_resume(**track):
        directory = tmp_path / "déjà vu #%3F?" / "run"
        identity = directory / "checkpoints/step-2/checkpoint.json"
        with pytest.raises(MemoryError), open_logger(directory, **track) as logger:
            for record in (step_record(1), step_record(2), eval_record(2), step_record(3)):
                logger.write_record(record)
            identity.parent.mkdir(parents=True)
            identity.write_text('{"step": 2}')
            logger.log_artifact(identity)
            identity.unlink()
            raise MemoryError
        with open_logger(directory, step=2, **track) as logger:
            logger.write_record(step_record(3))
            logger.write_record(step_record(4, loss=None, skipped=True))
            logger.write_record(event_record(4, "Stopped early."))
        assert not (capsys.readouterr().err or caplog.messages)
        return directory / "tracking"

    return run_and_resume


@skip_unless_installed("mlflow")
@pytest.mark.multiprocess
def test_mlflow_gets_one_run_with_every_step_once(interrupted_run):
    directory = interrupted_run(mlflow=True) / "mlflow"
    with closing(sqlite3.connect(directory / "mlflow.db")) as store:

        def fetch_rows(query, *values):
            return store.execute(query, values).fetchall()

        def fetch_metric(key):
            return fetch_rows("select step, value from metrics where key = ? order by step", key)

        assert fetch_rows("select name, status from runs") == [("run", "FINISHED")]
        assert fetch_metric("train/loss") == [(1, 6), (2, 3), (3, 2)]
        assert fetch_metric("train/skipped") == [(1, 0), (2, 0), (3, 0), (4, 1)]
        assert fetch_metric("train/exposure/web _2024_") == [(1, 8), (2, 16), (3, 24), (4, 32)]
        assert fetch_metric("dev/text_to_image/recall_at_1") == [(2, 0.5)]
        assert fetch_metric("dev/text_to_image/recall_at_1/high") == [(2, 0.7)]
        parameters = dict(fetch_rows("select key, value from params"))
        assert parameters == {"model": "tiny", "phases.0.recipe.lr": "0.001"}
        assert {"abc", "Stopped early."} <= dict(fetch_rows("select value, key from tags")).keys()
    [artifact] = directory.glob("artifacts/*/artifacts/checkpoints/step-2/checkpoint.json")
    assert artifact.read_text() == '{"step": 2}'


def read_wandb_entries(path):
    """The messages of a .wandb file: LevelDB's log format, after a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, pending = path.read_bytes(), 7, b""
    while position + 7 <= len(content):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        size, kind = (
            int.from_bytes(content[position + 4 : position + 6], "little"),
            content[position + 6],
        )
        position += 7 + size
        pending += content[position - size : position]
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


@skip_unless_installed("wandb")
@pytest.mark.multiprocess
def test_wandb_gets_one_run_with_every_step_once(interrupted_run):
    files = sorted(interrupted_run(wandb="offline").glob("wandb/wandb/offline-run-*/*.wandb"))
    entries = [entry for path in files for entry in read_wandb_entries(path)]

    def select_entries(kind):
        return [getattr(entry, kind) for entry in entries if entry.HasField(kind)]

    assert len({(run.run_id, run.project, run.display_name) for run in select_entries("run")}) == 1
    assert "phases" in {item.key for item in select_entries("run")[0].config.update}
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in row.item}
        for row in select_entries("history")
    ]
    assert [row["_step"] for row in rows] == list(range(6))
    losses = [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row]
    assert losses == [(1, 6), (2, 3), (3, 2)]
    assert rows[2]["dev/text_to_image/recall@1/low"] == 0.4
    assert rows[-1]["message"] == "Stopped early."
    assert [ending.exit_code for ending in select_entries("exit")] == [1, 0]
    [artifact] = select_entries("artifact")
    assert [file.path for file in artifact.manifest.contents] == [
        "checkpoints/step-2/checkpoint.json"
    ]


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("import:missing", "pip install 'siglip-toolkit[wandb]'"),
        ("start:raise", "ZeroDivisionError"),
        ("finish:raise", "ZeroDivisionError"),
        ("log:crash", "status 9"),
        ("import:hang", "not done 0 s after"),
        ("log:hang", "not done 0 s after"),
    ],
)
@pytest.mark.multiprocess
def test_a_failure_is_logged_once_and_loses_no_record(
    tmp_path, calls, monkeypatch, caplog, failure, cause
):
    monkeypatch.setenv("FAILURE", failure)
    call_name, mode = failure.split(":")
    with open_logger(tmp_path, wandb=True, wait_seconds=0 if mode == "hang" else 120) as logger:
        logger.write_record(step_record(1))
        if call_name != "finish":
            wait_until(lambda: any(call.startswith(call_name) for call in calls()))
        # Far more than a pipe would hold.
        for step in range(2, 501):
            logger.write_record(step_record(step))
    [warning] = caplog.messages
    assert cause in warning
    assert len(read_records(tmp_path / "records.jsonl")) == 500
    FileLock(tmp_path / "tracking/wandb/lock").acquire(timeout=60).lock.release()


@pytest.mark.multiprocess
def test_a_tracker_that_was_down_catches_up(tmp_path, calls, monkeypatch):
    monkeypatch.setenv("FAILURE", "start:raise")
    with open_logger(tmp_path, wandb=True) as logger:
        for step in range(1, 451):
            logger.write_record(step_record(step))
    monkeypatch.delenv("FAILURE")
    with open_logger(tmp_path, step=450, wandb=True) as logger:
        logger.write_record(step_record(451))
    assert [call for call in calls() if "log" in call] == [f"log {n}" for n in range(1, 452)]


@pytest.mark.multiprocess
def test_the_worker_finishes_a_run_that_was_killed(tmp_path, calls):
    code = (
        "import pathlib, sys; sys.path.insert(0, sys.argv[1] + '/fake');"
        "from siglip_train.records.metrics_logger import MetricsLogger, TrackConfig;"
        "directory, track = pathlib.Path(sys.argv[1]), TrackConfig(wandb=True);"
        "logger = MetricsLogger(directory, track, run_id='a', step=0, config={});"
        "input()"
    )
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdin=subprocess.PIPE) as run:
        wait_until(lambda: "start" in calls())
        run.send_signal(signal.SIGKILL)
        run.wait()
    wait_until(lambda: "finish 1" in calls())
    FileLock(tmp_path / "tracking/wandb/lock").acquire(timeout=60).lock.release()


@skip_unless_installed("mlflow")
@pytest.mark.multiprocess
def test_an_unresponsive_server_does_not_block_the_run(tmp_path, caplog):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(120)
        uri = f"http://127.0.0.1:{server.getsockname()[1]}"
        with open_logger(tmp_path, mlflow=uri, wait_seconds=0) as logger:
            connection, _ = server.accept()
            logger.write_record(step_record(1))
        connection.close()
    assert caplog.text.count("mlflow tracking failed") == 1
    assert len(read_records(tmp_path / "records.jsonl")) == 1


@pytest.mark.multiprocess
def test_a_file_that_cannot_be_sent_is_only_a_warning(tmp_path, calls, caplog):
    with open_logger(tmp_path, wandb=True) as logger:
        logger.log_artifact(tmp_path / "absent.json")
    assert "absent.json" in caplog.text
    assert calls()[-1] == "finish 0"


class Document(Config):
    track: TrackConfig = TrackConfig()


@pytest.fixture
def track(tmp_path):
    def load_track_config(text):
        (tmp_path / "run.yaml").write_text(f"track: {text}\n")
        config = load_config(tmp_path / "run.yaml", Document).track
        assert TrackConfig.model_validate(config.model_dump(mode="json")) == config
        return config.model_dump(exclude_defaults=True)

    return load_track_config


def test_short_forms(track, tmp_path):
    assert track("mlflow") == {"mlflow": {}}
    assert track("[mlflow, wandb]") == {"mlflow": {}, "wandb": {}}
    assert track("{mlflow: false, wandb: offline}") == {"wandb": {"mode": "offline"}}
    assert track("{wandb: birds}") == {"wandb": {"project": "birds"}}
    assert track("{mlflow: 'http://localhost:5000'}")["mlflow"]["uri"] == "http://localhost:5000"
    assert track("{mlflow: store}")["mlflow"]["uri"] == f"sqlite:///{tmp_path}/store/mlflow.db"


def test_mistakes_are_explained_and_a_password_is_not_repeated(track):
    with pytest.raises(InputError, match="Did you mean 'mlflow'"):
        track("mlfow")
    for form in ("{mlflow: '%s'}", "{mlflow: {uri: '%s'}}"):
        with pytest.raises(InputError, match="MLFLOW_TRACKING_URI") as raised:
            track(form % "postgresql://me:secret@localhost/runs")
        assert "secret" not in str(raised.value)
