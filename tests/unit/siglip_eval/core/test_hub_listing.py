"""Listing a repository whose `siblings` are capped and whose tree has several pages."""

import socket
import threading
import time

import pytest
from huggingface_hub import HfApi, constants, get_session

from siglip_eval.core import hub as hub_module
from siglip_eval.core import hub_session
from siglip_eval.core.errors import NetworkError
from siglip_eval.core.hub import HubRepo
from siglip_eval.core.storage import get_cache_directory, write_json
from siglip_eval.data.poolfile import open_pool
from tests.support.data_samples import write_sample_images
from tests.support.hub_server import (
    MAX_SIBLINGS,
    HubRequestError,
    loopback_hub,
    read_directory_files,
)

FILES = {f"test/{index:02}.txt": b"text" for index in range(40)}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    with loopback_hub(tmp_path, monkeypatch) as server:
        yield server


def reject_request(_request):
    raise HubRequestError(503)


def count_tree_requests(hub):
    return sum(request.startswith("GET tree") for request in hub.requests)


@pytest.mark.parametrize("hash_algorithm", ["sha1", "sha256"])
def test_a_pool_has_every_image_online_and_offline(
    hash_algorithm, hub, tmp_path, siglip_eval_command
):
    names = [f"test/{label}/{index}.png" for label in ("cat", "dog") for index in range(20)]
    write_sample_images(tmp_path / "images", names)
    repo = hub.add_repo("lab/set", hash_algorithm=hash_algorithm)
    commit = repo.commit(read_directory_files(tmp_path / "images"))
    assert len(HfApi().dataset_info("lab/set").siblings) == MAX_SIBLINGS < len(names)
    result = siglip_eval_command("init", "lab/set", "--out", tmp_path)
    assert result.status == 0, result.err
    config, pool = open_pool(tmp_path / "pool.yaml")
    assert (config.data.hub, len(pool.images)) == (f"lab/set@{commit}", len(names))
    hub.before = reject_request
    assert open_pool(tmp_path / "pool.yaml")[1].hash == pool.hash


def test_a_failed_page_never_gives_a_partial_listing(hub):
    def reject_later_pages(request):
        if request.startswith("GET tree") and count_tree_requests(hub) > 1:
            raise HubRequestError(503)

    hub.add_repo("lab/set").commit(FILES)
    hub.before = reject_later_pages
    with pytest.raises(NetworkError):
        HubRepo("lab/set", "dataset")
    hub.before = lambda _: None
    assert HubRepo("lab/set", "dataset").files == list(FILES)
    hub.before = reject_later_pages
    assert HubRepo("lab/set", "dataset").files == list(FILES)


def test_a_large_tree_is_listed_once(hub, monkeypatch):
    monkeypatch.setattr(hub_module, "_TREE_PAGE_SIZE", 16)
    hub.add_repo("lab/set").commit(FILES)
    assert HubRepo("lab/set").files == HubRepo("lab/set").files == list(FILES)
    assert count_tree_requests(hub) == 3


def test_a_cached_siblings_listing_cannot_shrink_a_data_set(hub, monkeypatch):
    monkeypatch.setattr(hub_module, "_TREE_PAGE_SIZE", 2)
    commit, siblings = hub.add_repo("lab/set").commit(FILES), list(FILES)[:MAX_SIBLINGS]
    write_json(
        get_cache_directory() / f"hub-listings/{commit}.json", "hub-listing", {"files": siblings}
    )
    hub.before = reject_request
    with pytest.raises(NetworkError):
        HubRepo(f"lab/set@{commit}", "dataset")
    assert HubRepo(f"lab/set@{commit}", "model").files == siblings
    hub.before = lambda _: None
    assert HubRepo(f"lab/set@{commit}", "model").files == list(FILES)


def test_a_stalled_listing_times_out_and_leaves_the_session_unchanged(hub, monkeypatch):
    def stall_first_page(request):
        if request.startswith("GET tree") and count_tree_requests(hub) == 1:
            finished.wait(20)

    monkeypatch.setattr(hub_session, "READ_TIMEOUT", 0.5)
    hub.add_repo("lab/set").commit(FILES)
    finished, hub.before, session = threading.Event(), stall_first_page, get_session()
    hooks = list(session.event_hooks["request"])
    assert HubRepo("lab/set").files == list(FILES)
    finished.set()
    assert count_tree_requests(hub) > 3
    assert get_session() is session and session.event_hooks["request"] == hooks


def test_a_refused_connection_falls_back_to_the_cache(hub, monkeypatch):
    hub.add_repo("lab/set").commit(FILES)
    HubRepo("lab/set").download_files(["test/00.txt"])
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        endpoint, session = f"http://127.0.0.1:{not_listening.getsockname()[1]}", get_session()
        online_repo = HubRepo("lab/set")
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(hub.endpoint, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        for repo in (online_repo, HubRepo("lab/set")):
            assert repo.files == list(FILES)
            assert (repo.download_files(["test/00.txt"]) / "test/00.txt").read_text() == "text"
            with pytest.raises(NetworkError):
                repo.download_files(["test/01.txt"])
    # A replaced session would have no timeout hook.
    assert get_session() is session
