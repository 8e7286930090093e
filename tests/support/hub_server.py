"""A Hub on loopback for the real huggingface_hub client, written from that client's source.

It has repositories, branches, tags, commits and LFS, and like the Hub it cannot move a ref.
"""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qs, parse_qsl, unquote, urlencode, urlsplit

from huggingface_hub import constants

TOKEN = "hf_LoopbackOnlyNotARealToken"
ATTRIBUTES = ".gitattributes"
LICENSES = ("apache-2.0", "mit", "other", "unknown")
_SERIAL = count()
_PAGE = 16
# The Hub omits files of a large repository from `siblings`.
MAX_SIBLINGS = 7


class HubRequestError(Exception):
    def __init__(self, status, message="refused", **headers):
        body = json.dumps({"error": message}).encode()
        self.answer = status, body, {"X-Error-Message": message, **headers}


class DroppedConnectionError(Exception):
    """The connection closes with no answer."""


def create_not_found_error(what):
    return HubRequestError(404, f"{what} not found", **{"X-Error-Code": f"{what}NotFound"})


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def is_large(name, size):
    return size > 10_000_000 or name.endswith((".safetensors", ".onnx", "_data", ".parquet"))


@dataclass
class Commit:
    files: dict
    parent: str | None
    title: str


@dataclass
class Repo:
    private: bool = False
    commits: dict = field(default_factory=dict)
    branches: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)
    objects: dict = field(default_factory=dict)
    hash_algorithm: str = "sha1"

    def commit(self, files, branch="main", title="By hand", name=None):
        """`files` is the whole tree."""
        name = name or hashlib.new(self.hash_algorithm, str(next(_SERIAL)).encode()).hexdigest()
        self.commits[name] = Commit(dict(files), self.branches.get(branch), title)
        self.branches[branch] = name
        return name

    def resolve(self, revision):
        name = (self.branches | self.tags).get(revision, revision)
        if name not in self.commits:
            raise create_not_found_error("Revision")
        return name

    def files(self, revision="main"):
        return self.commits[self.resolve(revision)].files

    def history(self, revision="main"):
        names = [self.resolve(revision)]
        while parent := self.commits[names[-1]].parent:
            names.append(parent)
        return names


def entry(repo, name, data):
    described, stored = {"type": "file", "path": name, "size": len(data)}, data
    if is_large(name, len(data)):
        stored = f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256(data)}\n".encode()
        described["lfs"] = {"oid": sha256(data), "size": len(data), "pointerSize": len(stored)}
    blob = b"blob %d\0%b" % (len(stored), stored)
    return described | {"oid": hashlib.new(repo.hash_algorithm, blob).hexdigest()}


class Hub:
    """`before` and `after` are called with each request's name, and may raise to spoil it."""

    def __init__(self, endpoint):
        self.endpoint, self.repos, self.requests = endpoint, {}, []
        self.before = self.after = lambda request: None
        self.lock = threading.RLock()

    def handle(self, method, url, body, authorized):
        parts = [unquote(each) for each in urlsplit(url).path.strip("/").split("/")]
        match parts:
            case ["api", "repos", "create"] | ["api", "validate-yaml"]:
                name, action, rest = None, parts[-1], []
            case ["api", "models" | "datasets", owner, repo, *rest]:
                name, (action, *rest) = f"{owner}/{repo}", rest or ["revision", "main"]
            case [owner, repo, "info", "lfs", "objects", "batch"]:
                name, action, rest = f"{owner}/{repo.removesuffix('.git')}", "batch", []
            case ["storage", owner, repo, oid]:
                # As with a signed address, no token is sent or needed.
                name, action, rest, authorized = f"{owner}/{repo}", "storage", [oid], True
            case ["datasets", owner, repo, "resolve", *rest] | [owner, repo, "resolve", *rest]:
                name, action = f"{owner}/{repo}", "resolve"
            case _:
                raise HubRequestError(404)
        request = " ".join([method, action, *rest])
        self.requests.append(request)
        self.before(request)
        with self.lock:
            repo = self.repos.get(name)
            if not authorized and (method not in ("GET", "HEAD") or not repo or repo.private):
                raise HubRequestError(401, "Invalid username or password.")
            if name and not repo:
                raise create_not_found_error("Repo")
            verb = "get" if method == "HEAD" else method.lower()
            answer = getattr(self, f"{verb}_{action.replace('-', '_')}")(name, repo, body, *rest)
        self.after(request)
        if action in ("tree", "commits"):
            return self._page(url, answer)
        return answer if isinstance(answer, tuple) else (200, json.dumps(answer).encode(), {})

    def _page(self, url, rows):
        query = dict(parse_qsl(urlsplit(url).query))
        if query.get("recursive", "").lower() != "true":
            rows = [row for row in rows if "/" not in row.get("path", "")]
        end = int(query.get("cursor", 0)) + _PAGE
        later = f"{self.endpoint}{urlsplit(url).path}?{urlencode(query | {'cursor': end})}"
        link = {"Link": f'<{later}>; rel="next"'} if end < len(rows) else {}
        return 200, json.dumps(rows[end - _PAGE : end]).encode(), link

    def add_repo(self, name, private=False, hash_algorithm="sha1"):
        self.repos[name] = Repo(private, hash_algorithm=hash_algorithm)
        self.repos[name].commit({ATTRIBUTES: b"*.onnx filter=lfs\n"}, title="initial commit")
        return self.repos[name]

    def post_create(self, _name, _repo, body):
        asked = json.loads(body)
        name = f"{asked['organization']}/{asked['name']}"
        url = {"url": f"{self.endpoint}/{name}"}
        if name in self.repos:
            return 409, json.dumps(url | {"error": "You already created this repo"}).encode(), {}
        self.add_repo(name, asked.get("visibility") == "private")
        return url

    def post_validate_yaml(self, _name, _repo, body):
        stated = re.search("(?m)^license: (.*)", json.loads(body)["content"])
        if stated and stated[1] not in LICENSES:
            problem = {"message": f'"license" must be one of [{", ".join(LICENSES)}]'}
            return 400, json.dumps({"errors": [problem], "warnings": []}).encode(), {}
        return {"errors": [], "warnings": []}

    def get_revision(self, name, repo, _body, revision):
        siblings = [{"rfilename": each} for each in repo.files(revision)][:MAX_SIBLINGS]
        sha = repo.resolve(revision)
        return {
            "id": name,
            "sha": sha,
            "private": repo.private,
            "siblings": siblings,
            "hashAlgorithm": repo.hash_algorithm,
        }

    def get_refs(self, _name, repo, _body):
        def listed(kind, refs):
            return [
                {"name": name, "ref": f"refs/{kind}/{name}", "targetCommit": commit}
                for name, commit in refs.items()
            ]

        # In Git an annotated tag is an object with a hash of its own.
        tags = {name: sha256(commit.encode())[:40] for name, commit in repo.tags.items()}
        branches = listed("heads", repo.branches)
        return {"branches": branches, "tags": listed("tags", tags), "converts": []}

    def get_commits(self, _name, repo, _body, revision):
        rest = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "message": ""}
        return [
            {"id": id, "title": repo.commits[id].title, **rest} for id in repo.history(revision)
        ]

    def get_tree(self, _name, repo, _body, revision):
        files = repo.files(revision)
        directories = {name.rpartition("/")[0] for name in files} - {""}
        listed = [
            {"type": "directory", "path": each, "oid": "0" * 40} for each in sorted(directories)
        ]
        return listed + [entry(repo, name, data) for name, data in files.items()]

    def post_paths_info(self, _name, repo, body, revision):
        files, asked = repo.files(revision), parse_qs(body.decode())["paths"]
        return [entry(repo, name, files[name]) for name in asked if name in files]

    def get_resolve(self, name, repo, _body, revision, *path):
        file, files = "/".join(path), repo.files(revision)
        if file not in files:
            raise create_not_found_error("Entry")
        data, headers = files[file], {"X-Repo-Commit": repo.resolve(revision)}
        if not is_large(file, len(data)):
            return 200, data, headers | {"ETag": f'"{entry(repo, file, data)["oid"]}"'}
        repo.objects.setdefault(oid := sha256(data), data)
        linked = {"X-Linked-Etag": f'"{oid}"', "X-Linked-Size": str(len(data))}
        # The Hub's storage has another host name, and older clients rely on that.
        storage = self.endpoint.replace("127.0.0.1", "localhost")
        return 302, b"", headers | linked | {"Location": f"{storage}/storage/{name}/{oid}"}

    def get_storage(self, _name, repo, _body, oid):
        return 200, repo.objects[oid], {}

    def put_storage(self, _name, repo, body, oid):
        if sha256(body) != oid:
            raise HubRequestError(400, "The checksum does not match")
        repo.objects[oid] = body
        return {}

    def post_batch(self, name, repo, body):
        objects = json.loads(body)["objects"]
        for each in objects:
            if each["oid"] not in repo.objects:
                href = f"{self.endpoint}/storage/{name}/{each['oid']}"
                each["actions"] = {"upload": {"href": href}}
        return {"transfer": "basic", "objects": objects}

    def post_preupload(self, _name, repo, body, revision):
        files, answers = repo.files(revision), []
        ignored = files.get(".gitignore", b"").decode().split()
        for each in json.loads(body)["files"]:
            path = each["path"]
            now = entry(repo, path, files[path]) if path in files else {}
            answers.append(
                {
                    "path": path,
                    "uploadMode": "lfs" if is_large(path, each["size"]) else "regular",
                    "shouldIgnore": any(fnmatch(path, pattern) for pattern in ignored),
                    "oid": now.get("lfs", now).get("oid"),
                }
            )
        return {"files": answers}

    def post_commit(self, name, repo, body, branch):
        if branch not in repo.branches:
            raise create_not_found_error("Revision")
        header, *changes = (json.loads(line) for line in body.splitlines())
        if header["value"].get("parentCommit") not in (None, repo.branches[branch]):
            raise HubRequestError(412, "A commit has happened since. Please refresh and try again.")
        files = dict(repo.files(branch))
        for change in changes:
            value, path = change["value"], change["value"]["path"]
            if change["key"] == "file":
                files[path] = base64.b64decode(value["content"])
            elif change["key"] == "lfsFile":
                if value["oid"] not in repo.objects:
                    raise HubRequestError(
                        400, "An LFS pointer pointed to a file that does not exist"
                    )
                files[path] = repo.objects[value["oid"]]
                files[ATTRIBUTES] = files.get(ATTRIBUTES, b"") + f"{path} filter=lfs\n".encode()
            elif files.pop(path, None) is None:
                raise create_not_found_error("Entry")
        commit = repo.commit(files, branch, header["value"]["summary"])
        return {"commitOid": commit, "commitUrl": f"{self.endpoint}/{name}/commit/{commit}"}

    def post_branch(self, _name, repo, body, branch):
        return self._add_ref(repo, repo.branches, branch, json.loads(body).get("startingPoint"))

    def post_tag(self, _name, repo, body, revision):
        return self._add_ref(repo, repo.tags, json.loads(body)["tag"], revision)

    def delete_branch(self, _name, repo, _body, branch):
        if repo.branches.pop(branch, None) is None:
            raise create_not_found_error("Revision")
        return {}

    def _add_ref(self, repo, refs, name, revision):
        if name in refs:
            raise HubRequestError(409, "Reference already exists")
        refs[name] = repo.resolve(revision or "main")
        return {}


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        size = int(self.headers.get("Content-Length", 0))
        body, authorized = self.rfile.read(size), self.headers["Authorization"] == f"Bearer {TOKEN}"
        try:
            if len(body) < size:
                raise DroppedConnectionError
            status, data, headers = self.server.hub.handle(
                self.command, self.path, body, authorized
            )
        except HubRequestError as refusal:
            status, data, headers = refusal.answer
        except DroppedConnectionError:
            return
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": str(len(data))}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *_):
        pass


@contextmanager
def loopback_hub(home, monkeypatch):
    """Point the client at a new Hub, in this process and in those that it starts."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    server.hub = Hub(endpoint)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    for name, value in {"HF_ENDPOINT": endpoint, "HF_HOME": home, "HF_TOKEN": TOKEN}.items():
        monkeypatch.setenv(name, str(value))
    for name, value in {
        "HF_HUB_CACHE": str(home / "downloads"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_ETAG_TIMEOUT": 60,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_XET": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv(name, str(value))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server.hub
    finally:
        server.shutdown()
        server.server_close()


def read_directory_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
