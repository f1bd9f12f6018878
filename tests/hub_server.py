"""A loopback Hub that the real `huggingface_hub` client can push to and download from."""

import base64
import hashlib
import itertools
import json
import re
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, quote, unquote, urlsplit

import hf_xet
import pytest

TOKEN = "hf_loopback"
USER = "acme"
GITATTRIBUTES = b"*.safetensors filter=lfs diff=lfs merge=lfs -text\n"
_LARGE_SUFFIXES = (".safetensors", ".bin", ".gguf", ".pt", ".pth", ".onnx", ".h5", ".model")
_WINDOW = 300
_DATE = "2026-01-01T00:00:00.000Z"


@dataclass
class Commit:
    sha: str
    title: str
    files: dict[str, bytes]
    parent: "Commit | None"


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    # Its large files are listed by their Xet hash alone. The client can read it, and upload small files.
    xet: bool = False
    # By ref. The rest are a stranger's.
    pull_request_authors: dict[str, str] = field(default_factory=dict)
    refs: dict[str, Commit] = field(default_factory=dict)
    commits: dict[str, Commit] = field(default_factory=dict)

    def at(self, revision="main"):
        for name in (revision, f"refs/heads/{revision}", f"refs/tags/{revision}"):
            if commit := self.refs.get(name) or self.commits.get(name):
                return commit
        raise Refusal(404, "Revision not found", "RevisionNotFound")

    def history(self, revision="main"):
        """Newest first."""
        commits = [self.at(revision)]
        while commits[-1].parent:
            commits.append(commits[-1].parent)
        return commits

    def commit(self, files, title, branch="main"):
        """Make `files` the whole content of a branch. A new branch starts from main."""
        ref = branch if branch.startswith("refs/") else f"refs/heads/{branch}"
        parent = self.refs.get(ref) or self.refs.get("refs/heads/main")
        content = sorted((name, _blob_id(data)) for name, data in files.items())
        sha = hashlib.sha1(repr((parent and parent.sha, title, content)).encode()).hexdigest()
        self.refs[ref] = self.commits[sha] = Commit(sha, title, files, parent)
        return sha


@dataclass
class Request:
    method: str
    path: str
    headers: dict[str, str]
    body: bytes


@dataclass
class _Fault:
    pattern: str
    action: int | str | dict | Callable[[], object]
    times: float


class Refusal(Exception):
    def __init__(self, status, message, code=None):
        headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
        self.response = status, headers, json.dumps({"error": message}).encode()


def _is_large(name, size):
    return size > 0 and (name.endswith(_LARGE_SUFFIXES) or size > 10_000_000)


def _blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _oid(name, data):
    return hashlib.sha256(data).hexdigest() if _is_large(name, len(data)) else _blob_id(data)


def _describe(name, data, blob_key, digest_key):
    if not _is_large(name, len(data)):
        return {"size": len(data), blob_key: _blob_id(data)}
    digest = _oid(name, data)
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize {len(data)}\n".encode()
    lfs = {digest_key: digest, "size": len(data), "pointerSize": len(pointer)}
    return {"size": len(data), blob_key: _blob_id(pointer), "lfs": lfs}


def _describe_in_xet(name, data, blob_key, digest_key):
    entry = _describe(name, data, blob_key, digest_key)
    if entry.pop("lfs", None):
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(data)
            entry["xetHash"] = hf_xet.hash_files([file.name])[0].hash
    return entry


def _last_change(commit, name):
    while commit.parent and commit.parent.files.get(name) == commit.files[name]:
        commit = commit.parent
    return {"id": commit.sha, "title": commit.title, "date": _DATE}


def _part_of(data, wanted):
    """The status, headers and body that answer a Range header."""
    if not (match := re.fullmatch(r"bytes=(\d+)-(\d*)", wanted)):
        return 200, {}, data
    start, stop = int(match[1]), min(len(data), int(match[2] or len(data)) + 1)
    if start >= stop:
        raise Refusal(416, "Range not satisfiable")
    return 206, {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}, data[start:stop]


def _drip(body):
    for index in range(len(body)):
        time.sleep(0.02)
        yield body[index : index + 1]


class Hub:
    """`TOKEN` writes to any repo and reads private ones. Nobody is let into the files of a gated repo."""

    def __init__(self):
        self.repos: dict[str, Repo] = {}
        self.requests: list[Request] = []
        # Calls to the API in a window, which ends when the client has waited for it.
        self.quota, self.waits, self._calls = float("inf"), [], 0
        self._objects: dict[str, bytes] = {}
        self._faults: list[_Fault] = []
        self._lock = threading.RLock()
        # For files alone, by repo. The requests include HEADs and those to the CDN.
        self.bytes_served, self.requests_served = Counter(), Counter()
        self.ignores_ranges = False
        self._servers, self._cdn, self._signature = [], None, 0
        self.url = self._listen()

    def _listen(self):
        self._servers.append(server := _Server(("127.0.0.1", 0), _Handler))
        server.hub = self
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def use_cdn(self):
        """From now on, redirect large files to signed links under /cdn/ on another port."""
        self._cdn = self._cdn or self._listen()

    def expire_links(self):
        self._signature += 1

    def seed(self, repo_id, content, *, private=False, gated=False, branch="main", replace=False):
        """Commit a folder, or a dict from names to bytes (None deletes), and return the commit's hash.

        `branch` may be a whole ref, such as `refs/tags/v1`. With `replace`, all other files are deleted.
        """
        if not isinstance(content, dict):
            paths = (path for path in Path(content).rglob("*") if path.is_file())
            content = {path.relative_to(content).as_posix(): path.read_bytes() for path in paths}
        repo = self.repos.get(repo_id) or self._create(repo_id, private, gated)
        start = repo.refs.get(branch) or repo.refs.get(f"refs/heads/{branch}") or repo.at()
        files = ({".gitattributes": GITATTRIBUTES} if replace else start.files) | content
        return repo.commit({name: data for name, data in files.items() if data is not None}, "Seed", branch)

    def files(self, repo_id, revision="main"):
        return dict(self.repos[repo_id].at(revision).files)

    def head(self, repo_id):
        return self.repos[repo_id].at().sha

    def fail(self, pattern, action, times=float("inf")):
        """Disturb the requests whose "METHOD /path" holds the regular expression.

        `action` is a status to answer with, "drop" to hang up before acting, "lose reply" to hang up after
        acting, "truncate" to hang up halfway through the reply, "drip" to send it byte by byte, "flood" to
        send no end of it, a dict of headers to overrule, or a function to call first.
        """
        self._faults.append(_Fault(pattern, action, times))

    def sleep(self, seconds):
        self.waits.append(seconds)
        if seconds >= _WINDOW:
            self._calls = 0

    def heal(self):
        self._faults.clear()

    def downloaded(self):
        """The names of the files that were fetched."""
        found = (re.search(r"/resolve/[^/]+/(.+)", r.path) for r in self.requests if r.method == "GET")
        return {unquote(match[1]) for match in found if match}

    def uploaded(self):
        """Every byte received: paths, headers and bodies, and what the bodies carry in base64."""
        parts = []
        for request in self.requests:
            parts += [unquote(request.path).encode(), repr(request.headers).encode(), request.body]
            if re.search("/(commit|preupload)/", request.path):
                encoded = re.findall(rb'"(?:content|sample)": ?"([^"]*)"', request.body)
                parts += map(base64.b64decode, encoded)
        return b"\n".join(parts)

    def respond(self, request):
        """A status, headers and a body, or None to hang up."""
        with self._lock:
            self.requests.append(request)
            line = f"{request.method} {urlsplit(request.path).path}"
            fault = next((f for f in self._faults if f.times > 0 and re.search(f.pattern, line)), None)
            action = fault and fault.action
            if fault:
                fault.times -= 1
            if action == "drop":
                return None
            if callable(action):
                action()
            try:
                if isinstance(action, int):
                    raise Refusal(action, "Injected fault")
                self._count(line)
                result = self._route(line, request)
            except Refusal as refusal:
                return refusal.response
            reply = result if isinstance(result, tuple) else ({}, json.dumps(result).encode())
            status, headers, body = reply if len(reply) == 3 else (200, *reply)
            if action == "truncate":
                return status, headers | {"Content-Length": len(body)}, body[: len(body) // 2]
            if action in ("drip", "flood"):
                return status, headers, _drip(body) if action == "drip" else itertools.repeat(body)
            if isinstance(action, dict):
                headers |= action
            return None if action == "lose reply" else (status, headers, body)

    def _count(self, line):
        self._calls += " /api/" in line
        if " /api/" in line and self._calls > self.quota:
            refusal = Refusal(429, "Too many requests")
            refusal.response[1]["RateLimit"] = f'"api";r=0;t={_WINDOW}'
            raise refusal

    def _route(self, line, request):
        repo = r"([^/]+/[^/]+)"
        routes = {
            "GET /api/whoami-v2": self._whoami,
            "POST /api/repos/create": self._create_repo,
            "POST /api/validate-yaml": lambda request: {},
            f"GET /api/models/{repo}(?:/revision/(.+))?": self._info,
            f"GET /api/models/{repo}/auth-check(/write)?": self._auth_check,
            f"GET /api/models/{repo}/tree/([^/]+)(?:/(.+))?": self._tree,
            f"GET /api/models/{repo}/lfs-files": self._large_files,
            f"GET /api/models/{repo}/discussions": self._discussions,
            f"GET /api/models/{repo}/refs": self._refs,
            f"GET /api/models/{repo}/commits/(.+)": self._commits,
            f"POST /api/models/{repo}/preupload/(.+)": self._preupload,
            f"POST /api/models/{repo}/commit/(.+)": self._commit,
            rf"POST /{repo}\.git/info/lfs/objects/batch": self._batch,
            "PUT /lfs/([0-9a-f]{64})": self._store,
            f"(?:GET|HEAD) /{repo}/resolve/([^/]+)/(.+)": self._resolve,
            rf"(?:GET|HEAD) /cdn/(\d+)/{repo}/([0-9a-f]{{40}})/(.+)": self._from_cdn,
        }
        for pattern, handler in routes.items():
            if match := re.fullmatch(pattern, line):
                return handler(request, *(part and unquote(part) for part in match.groups()))
        raise Refusal(404, "No such route")

    def _create(self, repo_id, private=False, gated=False):
        repo = self.repos[repo_id] = Repo(private, gated)
        repo.commit({".gitattributes": GITATTRIBUTES}, "initial commit")
        return repo

    def _log_in(self, request):
        if request.headers.get("authorization") != f"Bearer {TOKEN}":
            raise Refusal(401, "Invalid credentials in Authorization header")

    def _open(self, request, repo_id):
        known = request.headers.get("authorization") == f"Bearer {TOKEN}"
        repo = self.repos.get(repo_id)
        if repo is None or (repo.private and not known):
            raise Refusal(404 if known else 401, "Repository not found", "RepoNotFound")
        return repo

    def _whoami(self, request):
        self._log_in(request)
        return {"name": USER, "type": "user", "orgs": []}

    def _auth_check(self, request, repo_id, write):
        if write:
            self._log_in(request)
        if self._open(request, repo_id).gated and not write:
            raise Refusal(403, "Access to this model is restricted", "GatedRepo")
        return {}

    def _create_repo(self, request):
        self._log_in(request)
        asked = json.loads(request.body)
        repo_id = f"{asked['organization'] or USER}/{asked['name']}"
        answer = {"url": f"{self.url}/{repo_id}"}
        if repo_id in self.repos:
            refusal = Refusal(409, "You already created this model repo")
            refusal.response = (*refusal.response[:2], json.dumps(answer).encode())
            raise refusal
        self._create(repo_id, private=asked.get("visibility") == "private")
        return answer

    def _info(self, request, repo_id, revision):
        repo = self._open(request, repo_id)
        commit, sized = repo.at(revision or "main"), "blobs=" in request.path
        describe = _describe_in_xet if repo.xet else _describe
        siblings = [
            {"rfilename": name} | (describe(name, data, "blobId", "sha256") if sized else {})
            for name, data in commit.files.items()
        ]
        state = {"private": repo.private, "gated": repo.gated and "manual", "lastModified": _DATE}
        return {
            "id": repo_id,
            "sha": commit.sha,
            "siblings": siblings,
            "storageVersion": 1 + repo.xet,
        } | state

    def _tree(self, request, repo_id, revision, folder):
        start, entries = f"{folder}/" if folder else "", {}
        repo = self._open(request, repo_id)
        commit, describe = repo.at(revision), _describe_in_xet if repo.xet else _describe
        for name, data in commit.files.items():
            if name.startswith(start):
                for end in re.finditer("/", name[len(start) :]):
                    entries[name[: len(start) + end.start()]] = {"type": "directory", "oid": "0" * 40}
                entries[name] = {"type": "file"} | describe(name, data, "oid", "oid")
                if "expand=true" in request.path.lower():
                    entries[name]["lastCommit"] = _last_change(commit, name)
        if folder and not entries:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        recursive = "recursive=true" in request.path.lower()
        return [
            {"path": name} | entry
            for name, entry in entries.items()
            if recursive or "/" not in name[len(start) :]
        ]

    def _large_files(self, request, repo_id):
        self._log_in(request)
        repo = self._open(request, repo_id)
        names = {data: name for commit in repo.commits.values() for name, data in commit.files.items()}
        return [
            {
                "fileOid": _oid(name, data),
                "filename": name,
                "oid": "0" * 40,
                "pushedAt": _DATE,
                "size": len(data),
            }
            for data, name in names.items()
            if _is_large(name, len(data)) and not repo.xet
        ]

    def _discussions(self, request, repo_id):
        repo, [author] = self._open(request, repo_id), parse_qs(urlsplit(request.path).query)["author"]
        common = {"title": "", "createdAt": _DATE, "status": "open", "isPullRequest": True}
        found = [
            common
            | {
                "num": int(ref.split("/")[2]),
                "author": {"name": name},
                "repo": {"name": repo_id, "type": "model"},
            }
            for ref, name in repo.pull_request_authors.items()
            if name == author
        ]
        return {"count": len(found), "start": 0, "discussions": found}

    def _refs(self, request, repo_id):
        refs = self._open(request, repo_id).refs
        kinds = {"branches": "heads", "tags": "tags", "converts": "convert", "pullRequests": "pr"}
        return {
            kind: [
                {"name": ref.split("/", 2)[2], "ref": ref, "targetCommit": commit.sha}
                for ref, commit in refs.items()
                if ref.startswith(f"refs/{folder}/")
            ]
            for kind, folder in kinds.items()
        }

    def _commits(self, request, repo_id, revision):
        return [
            {"id": commit.sha, "title": commit.title, "message": "", "authors": [], "date": _DATE}
            for commit in self._open(request, repo_id).history(revision)
        ]

    def _preupload(self, request, repo_id, revision):
        self._log_in(request)
        present, asked = self._open(request, repo_id).at(revision).files, json.loads(request.body)
        rules = asked.get("gitIgnore", present.get(".gitignore", b"").decode()).split()
        return {
            "files": [
                {
                    "path": (name := file["path"]),
                    "uploadMode": "lfs" if _is_large(name, file["size"]) else "regular",
                    "shouldIgnore": any(Path(name).match(rule) for rule in rules),
                    "oid": _oid(name, present[name]) if name in present else None,
                }
                for file in asked["files"]
            ]
        }

    def _batch(self, request, repo_id):
        self._log_in(request)
        self._open(request, repo_id)
        objects = json.loads(request.body)["objects"]
        for item in objects:
            if item["oid"] not in self._objects:
                item["actions"] = {"upload": {"href": f"{self.url}/lfs/{item['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def _store(self, request, oid):
        if hashlib.sha256(request.body).hexdigest() != oid:
            raise Refusal(400, "The content does not match its digest")
        self._objects[oid] = request.body
        return {}

    def _commit(self, request, repo_id, branch):
        self._log_in(request)
        repo = self._open(request, repo_id)
        header, *operations = map(json.loads, request.body.splitlines())
        head = repo.at(branch)
        if header["value"].get("parentCommit", head.sha) != head.sha:
            raise Refusal(412, "A commit has happened since. Please refresh and try again.")
        files = dict(head.files)
        for operation in operations:
            kind, value = operation["key"], operation["value"]
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self._objects[value["oid"]]
            elif files.pop(value["path"], None) is None:
                raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
        sha = repo.commit(files, header["value"]["summary"], branch)
        return {"commitUrl": f"{self.url}/{repo_id}/commit/{sha}", "commitOid": sha}

    def _resolve(self, request, repo_id, revision, name):
        self.requests_served[repo_id] += 1
        repo = self._open(request, repo_id)
        if repo.gated and name != "README.md":
            raise Refusal(403, "Access to this model is restricted", "GatedRepo")
        commit = repo.at(revision)
        if name not in commit.files:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        data = commit.files[name]
        headers = {"X-Repo-Commit": commit.sha}
        # Hashing a large file for each of its ranges would take most of the time.
        if "range" not in request.headers:
            headers["ETag"] = f'"{_oid(name, data)}"'
        if not (self._cdn and _is_large(name, len(data))):
            return self._send(request, repo_id, data, headers)
        link = f"{self._cdn}/cdn/{self._signature}/{repo_id}/{commit.sha}/{quote(name)}"
        linked = {"Location": link, "X-Linked-Size": len(data), "X-Linked-Etag": headers.get("ETag", "")}
        return 302, headers | linked, b""

    def _from_cdn(self, request, signature, repo_id, sha, name):
        self.requests_served[repo_id] += 1
        if int(signature) != self._signature:
            raise Refusal(403, "The link has expired")
        return self._send(request, repo_id, self.repos[repo_id].at(sha).files[name], {})

    def _send(self, request, repo_id, data, headers):
        status, ranged, body = _part_of(data, "" if self.ignores_ranges else request.headers.get("range", ""))
        self.bytes_served[repo_id] += len(body) * (request.method == "GET")
        return status, headers | ranged, body


class _Server(ThreadingHTTPServer):
    # With the default of 5, a connection of a client with many threads waits a second to be tried again.
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        response = self.server.hub.respond(Request(self.command, self.path, headers, body))
        if response is None:
            return
        status, headers, body = response
        self.send_response(status)
        whole = isinstance(body, bytes)
        for name, value in (({"Content-Length": len(body)} if whole else {}) | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            with suppress(ConnectionError):
                self.wfile.writelines([body] if whole else body)

    do_GET = do_HEAD = do_POST = do_PUT = _serve

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """A fresh Hub, at which the clients of this process and of its children point."""
    from huggingface_hub import constants, file_download, hf_api
    from huggingface_hub.utils import _http

    server, scratch = Hub(), tmp_path_factory.mktemp("hub-client")
    settings = {
        "HF_HUB_CACHE": str(scratch / "cache"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_OFFLINE": False,
        "HF_TOKEN_PATH": str(scratch / "token"),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    # The endpoint is read at import, and kept by two shared clients.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)
    no_waiting = SimpleNamespace(**vars(time) | {"sleep": server.sleep})
    monkeypatch.setattr("pree_hf.models.hub_errors.time", no_waiting)
    monkeypatch.setattr(_http, "time", no_waiting)
    monkeypatch.setattr(file_download, "time", no_waiting)
    yield server
    server.close()
