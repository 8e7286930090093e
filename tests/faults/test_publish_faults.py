"""Whatever goes wrong, main is the old release or a whole, checked new one, and a rerun ends it."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from huggingface_hub import _commit_api
from huggingface_hub.utils import http_backoff, httpx

from siglip_eval import CheckFailed, InputError, NetworkError, publish_package
from siglip_eval.core import hub_session
from tests.support.hub_server import DroppedConnectionError, HubRequestError, read_directory_files
from tests.support.releases import (
    REPO,
    create_other_release,
    edit_json,
    get_revision_files,
    rehash_manifest,
)

LOCK = Path("model.lock.json")
WRITES = [
    "POST branch",
    "PUT storage",
    "POST commit staging",
    "POST tag",
    "POST commit main",
    "DELETE branch",
]
OTHERS = [
    "GET revision",
    "GET refs",
    "GET tree",
    "POST validate-yaml",
    "POST preupload",
    "POST batch",
    "HEAD resolve",
    "GET resolve",
    "GET storage",
    "GET commits",
    "POST paths-info",
]
STEPS = WRITES + [pytest.param(each, marks=pytest.mark.verify) for each in OTHERS]


class Scene:
    """A repository with an old release on main, and a new package for it."""

    def __init__(self, hub, package):
        self.hub, self.package, self.repo = hub, package, hub.add_repo(REPO, private=True)
        self.new, self.old = (
            read_directory_files(package),
            read_directory_files(create_other_release(package)),
        )
        self.repo.commit(self.old)
        self.fired = False

    def on(self, when, step, act, lasting=False):
        """Call `act` at the first such request, and if `lasting` at every request after it."""

        def hook(request):
            if (lasting and self.fired) or (not self.fired and request.startswith(step)):
                self.fired = True
                act()

        setattr(self.hub, when, hook)

    def publish(self):
        return publish_package(self.package, REPO, tag="v2")

    def assert_safe(self):
        assert self.fired
        if "v2" in self.repo.tags:
            assert get_revision_files(self.repo, "v2") == self.new
        for commit in self.repo.history()[:-1]:
            files = get_revision_files(self.repo, commit)
            assert files == self.old or (files == self.new and "v2" in self.repo.tags)
        if LOCK.exists():
            assert json.loads(LOCK.read_text())["commit"] == self.repo.tags["v2"]

    def assert_released_once(self):
        self.assert_safe()
        assert (get_revision_files(self.repo, "main"), LOCK.exists()) == (self.new, True)
        assert (list(self.repo.tags), list(self.repo.branches)) == (["v2"], ["main"])
        titles = [commit.title for commit in self.repo.commits.values()]
        assert titles[2:] == ["Stage v2", f"Release v2 ({self.repo.tags['v2']})"]


@pytest.fixture
def scene(hub, package, warm, pauses):
    return Scene(hub, package)


def throw(error):
    def act():
        raise error

    return act


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("when", "error"),
    [
        ("before", HubRequestError(429)),
        ("after", HubRequestError(500)),
        ("after", DroppedConnectionError()),
        pytest.param("before", DroppedConnectionError(), marks=pytest.mark.verify),
    ],
    ids=["429", "500-once-landed", "dropped-once-landed", "dropped"],
)
def test_one_failed_request_is_survived(step, when, error, scene):
    scene.on(when, step, throw(error))
    scene.publish()
    scene.assert_released_once()


@pytest.mark.parametrize("step", STEPS)
def test_a_rerun_finishes_after_an_outage(step, scene):
    scene.on("before", step, throw(HubRequestError(503)), lasting=True)
    with pytest.raises(NetworkError):
        scene.publish()
    scene.assert_safe()
    scene.hub.before = lambda _: None
    scene.publish()
    scene.assert_released_once()


@pytest.mark.parametrize(
    "step",
    [
        each if each == "POST commit staging" else pytest.param(each, marks=pytest.mark.verify)
        for each in [*WRITES, "GET storage", "POST paths-info"]
    ],
)
def test_a_rerun_finishes_after_sigkill(step, scene):
    command = [sys.executable, "-m", "siglip_eval.pack", "publish", scene.package, REPO]
    scene.on("after", step, lambda: os.killpg(process.pid, signal.SIGKILL))
    environment = os.environ | {"TMPDIR": str(scene.package.parent)}
    with subprocess.Popen([*command, "--tag=v2"], env=environment, process_group=0) as process:
        assert process.wait() == -signal.SIGKILL
    scene.assert_safe()
    scene.publish()
    scene.assert_released_once()


def test_a_lost_answer_to_creating_the_repository(hub, package, warm, pauses):
    def lose(request):
        if request == "POST create":
            raise HubRequestError(500)

    hub.after = lose
    publish_package(package, REPO)
    assert get_revision_files(hub.repos[REPO], "main") == read_directory_files(package)


def test_a_rate_limit_is_waited_out(scene, pauses):
    scene.on("before", "POST commit main", throw(HubRequestError(429, RateLimit='"api";r=0;t=55')))
    scene.publish()
    assert pauses == [55]


@pytest.mark.parametrize("reconnected", [False, True])
def test_a_commit_that_never_answers_times_out(reconnected, scene, monkeypatch):
    def send_anew(**arguments):
        """A refused connection makes the client replace its session, unless we prevent that."""
        with socket.socket() as not_listening, pytest.raises(httpx.NetworkError):
            not_listening.bind(("127.0.0.1", 0))
            http_backoff("GET", f"http://127.0.0.1:{not_listening.getsockname()[1]}", max_retries=1)
        return send(**arguments)

    if reconnected:
        send = _commit_api._send_commit
        monkeypatch.setattr(_commit_api, "_send_commit", send_anew)
    monkeypatch.setattr(hub_session, "READ_TIMEOUT", 0.5)
    finished, gave_up = threading.Event(), []
    scene.on("after", "POST commit main", lambda: gave_up.append(not finished.wait(60)))
    scene.publish()
    assert not gave_up
    finished.set()
    scene.assert_released_once()


def test_a_failed_canary_releases_nothing(scene, siglip_pack_command):
    edit_json(scene.package / "preprocessor_config.json", lambda each: each.update(resample=2))
    rehash_manifest(scene.package)
    result = siglip_pack_command("publish", scene.package, REPO)
    assert (result.status, "\n  pixels (" in result.err) == (1, True)
    assert (get_revision_files(scene.repo, "main"), scene.repo.tags, LOCK.exists()) == (
        scene.old,
        {},
        False,
    )


def test_a_file_damaged_on_its_way_is_caught_and_sent_again(scene):
    def damage():
        (staging,) = set(scene.repo.branches) - {"main"}
        scene.repo.files(staging)["config.json"] += b" "

    scene.on("after", "POST commit staging", damage)
    with pytest.raises(CheckFailed, match=r"config\.json does not have its SHA-256"):
        scene.publish()
    assert (get_revision_files(scene.repo, "main"), scene.repo.tags) == (scene.old, {})
    scene.publish()
    assert get_revision_files(scene.repo, "main") == scene.new


def test_main_gets_what_was_checked_though_the_folder_changed(scene):
    scene.on("after", "POST tag", lambda: (scene.package / "config.json").write_text("{}"))
    scene.publish()
    scene.assert_released_once()


@pytest.mark.parametrize("step", ["POST commit staging", "POST paths-info", "POST commit main"])
def test_a_concurrent_release_on_main_is_kept(step, scene):
    theirs = read_directory_files(create_other_release(scene.package)) | {"README.md": b"Theirs"}
    scene.on("before", step, lambda: scene.repo.commit(theirs))
    with pytest.raises(CheckFailed, match="Someone else committed"):
        scene.publish()
    assert get_revision_files(scene.repo, "main") == theirs
    scene.publish()
    assert get_revision_files(scene.repo, "main") == scene.new
    assert [each.title for each in scene.repo.commits.values()].count("Stage v2") == 1


def test_a_concurrent_tag_is_kept(scene):
    head = scene.repo.branches["main"]
    scene.on("before", "POST tag", lambda: scene.repo.tags.update(v2=head))
    with pytest.raises(InputError, match="tags never move"):
        scene.publish()
    assert (scene.repo.tags, scene.repo.branches["main"], LOCK.exists()) == (
        {"v2": head},
        head,
        False,
    )


def test_another_publisher_may_delete_the_staging_branch(scene):
    branches = scene.repo.branches
    scene.on("before", "DELETE branch", lambda: branches.pop(*set(branches) - {"main"}))
    scene.publish()
    scene.assert_released_once()


@pytest.mark.verify
def test_two_publishers_of_one_package_make_one_release(scene):
    command = [sys.executable, "-m", "siglip_eval.pack", "publish", scene.package, REPO, "--tag=v2"]
    processes, scene.fired = [subprocess.Popen(command) for _ in range(2)], True
    assert [each.wait() for each in processes] == [0, 0]
    scene.assert_released_once()
