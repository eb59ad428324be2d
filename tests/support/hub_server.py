"""A stand-in Hugging Face Hub on loopback, for the real client: model repositories, commits, downloads and faults."""

import base64
import hashlib
import json
import re
import sys
import tempfile
import threading
import uuid
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

WRITE_TOKEN = "hf_" + "w" * 34
READ_TOKEN = "hf_" + "r" * 34
USER = "tester"

_REPO = r"(?P<repo_id>[^/]+/[^/]+)"
_API = f"/api/models/{_REPO}"
ENDPOINTS = {
    "whoami": "GET /api/whoami-v2",
    "create_repo": "POST /api/repos/create",
    "validate_yaml": "POST /api/validate-yaml",
    "info": f"GET {_API}(/revision/(?P<revision>[^/]+))?",
    "auth_check": f"GET {_API}/auth-check/write",
    "tree": f"GET {_API}/tree/(?P<revision>[^/]+)",
    "refs": f"GET {_API}/refs",
    "commits": f"GET {_API}/commits/(?P<revision>[^/]+)",
    "create_branch": f"POST {_API}/branch/(?P<branch>[^/]+)",
    "create_tag": f"POST {_API}/tag/(?P<revision>[^/]+)",
    "preupload": f"POST {_API}/preupload/(?P<revision>[^/]+)",
    "commit": f"POST {_API}/commit/(?P<revision>[^/]+)",
    "lfs_batch": rf"POST /{_REPO}\.git/info/lfs/objects/batch",
    "lfs_put": "PUT /lfs/(?P<oid>[0-9a-f]+)",
    "resolve": f"(GET|HEAD) /{_REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)",
}


@dataclass
class Token:
    user: str = USER
    role: str = "write"  # read, write or fineGrained
    orgs: dict[str, str] = field(default_factory=dict)  # the user's role in each
    scopes: tuple[str, ...] = ()  # the owners under which a fine-grained token may write

    def sees(self, owner):
        return owner == self.user or owner in self.orgs

    def writes(self, owner):
        allowed = self.role == "write" or owner in self.scopes
        return allowed and (owner == self.user or self.orgs.get(owner, "read") != "read")


@dataclass
class Commit:
    message: str
    files: dict[str, bytes]  # the whole tree
    sha: str = field(default_factory=lambda: hashlib.sha1(uuid.uuid4().bytes).hexdigest())


@dataclass
class Repo:
    private: bool
    gated: bool = False
    tags: dict[str, str] = field(default_factory=dict)
    branches: dict[str, list[Commit]] = field(  # oldest commit first
        default_factory=lambda: {"main": [Commit("initial commit", {".gitattributes": b"*.safetensors filter=lfs\n"})]}
    )

    def files(self, branch="main"):
        return self.branches[branch][-1].files

    def history(self, revision):
        revision = self.tags.get(revision) or revision or "main"
        for name, commits in self.branches.items():
            for end, commit in enumerate(commits, 1):
                if revision == commit.sha or (revision == name and end == len(commits)):
                    return commits[:end]
        raise Reply.error(404, "Invalid rev id", "RevisionNotFound")


class Reply(Exception):
    """An answer to a request. Raising one ends the request with it."""

    def __init__(self, body, status=200, headers=None):
        self.body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.status = status
        self.headers = headers or {}

    @classmethod
    def error(cls, status, message, code=None):
        return cls({"error": message}, status, {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {}))


class HubServer:
    """`with HubServer() as hub:`, then `hub.env` for a subprocess or `hub.connect(monkeypatch)` for this process."""

    def __init__(self):
        self.repos: dict[str, Repo] = {}
        self.tokens = {WRITE_TOKEN: Token(), READ_TOKEN: Token(role="read")}
        self.requests: list[str] = []  # by the names in ENDPOINTS
        self.unserved: set[str] = set()  # endpoints that answer with a bare 404, as on a mirror
        self.serves_commits = True  # if not, files can only be asked for by their branch
        self.on_request = lambda endpoint: None  # called before a request is served
        self._lfs: dict[str, bytes] = {}
        self._faults = defaultdict(deque)
        self._holds: dict[str, threading.Event] = {}
        self._lock = threading.Lock()

    def __enter__(self):
        self._home = tempfile.TemporaryDirectory()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.hub = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        for hold in self._holds.values():
            hold.set()
        self._http.shutdown()
        self._http.server_close()
        self._home.cleanup()

    @property
    def env(self):
        """It also keeps the client away from the machine's own login and download cache."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": WRITE_TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_CACHE": f"{self._home.name}/hub",
            "HF_TOKEN_PATH": f"{self._home.name}/token",
        }

    def connect(self, monkeypatch):
        """Point this process's client here. It read the environment when it was imported."""
        from huggingface_hub import constants, hf_api

        for name, value in self.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        for name, value in {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_CACHE": self.env["HF_HUB_CACHE"],
            "HF_TOKEN_PATH": self.env["HF_TOKEN_PATH"],
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", self.url)
        # transformers keeps a client of its own, which would go on asking an earlier test's server.
        if transformers_hub := sys.modules.get("transformers.utils.hub"):
            monkeypatch.setattr(transformers_hub, "_hf_api", None)

    def seed(self, repo_id, files, private=False, gated=False):
        """Commit a folder, or a dict of names and bytes, to main. The repository is made if it is new."""
        if isinstance(files, Path):
            files = {p.relative_to(files).as_posix(): p.read_bytes() for p in files.rglob("*") if p.is_file()}
        repo = self.repos.setdefault(repo_id, Repo(private, gated))
        repo.branches["main"].append(Commit("seed", repo.files() | files))
        return repo

    def forget_uploads(self):
        """Large files are asked for again, even if an earlier push brought them."""
        self._lfs.clear()

    def fail(self, endpoint, status, times=1, retry_after=None):
        """Answer the next requests with `status`. `retry_after=0` spares a subprocess its waits."""
        reply = Reply(b"<html>Trouble</html>", status) if status >= 500 else Reply.error(status, "Injected")
        if retry_after is not None:
            reply.headers["Retry-After"] = str(retry_after)
        self._inject(endpoint, reply, times)

    def drop(self, endpoint, times=1, after_effect=False):
        """Close the connection without an answer, before or after doing what was asked."""
        self._inject(endpoint, "lose reply" if after_effect else "lose request", times)

    def hold(self, endpoint):
        """Make requests wait until the returned event is set."""
        self._inject(endpoint, None, 0)
        return self._holds.setdefault(endpoint, threading.Event())

    def _inject(self, endpoint, fault, times):
        assert endpoint in ENDPOINTS, f"choose from {list(ENDPOINTS)}"
        self._faults[endpoint].extend([fault] * times)

    def answer(self, request, secret, body):
        """The reply, or None to drop the connection."""
        routes = ((name, re.fullmatch(pattern, request)) for name, pattern in ENDPOINTS.items())
        endpoint, match = next(((name, match) for name, match in routes if match), (None, None))
        self.requests.append(endpoint or request)
        self.on_request(endpoint)
        if not match or endpoint in self.unserved:
            return Reply.error(404, f"The stand-in does not serve {request}")
        if endpoint in self._holds:
            self._holds[endpoint].wait(60)
        with self._lock:
            fault = self._faults[endpoint].popleft() if self._faults[endpoint] else None
            if fault and fault != "lose reply":
                return fault if isinstance(fault, Reply) else None
            if secret and secret not in self.tokens:
                return Reply.error(401, "Invalid credentials in Authorization header")
            parts = {name: value and unquote(value) for name, value in match.groupdict().items()}
            try:
                reply = Reply(getattr(self, f"_{endpoint}")(self.tokens.get(secret), body, **parts))
            except Reply as raised:
                reply = raised
            return None if fault else reply

    def _repo(self, token, repo_id, write=False):
        repo, owner = self.repos.get(repo_id), repo_id.split("/")[0]
        if not repo or (repo.private and not (token and token.sees(owner))):
            raise Reply.error(404 if token else 401, "Repository not found", "RepoNotFound")
        if write and not (token and token.writes(owner)):
            raise Reply.error(403, "You have no write access to this repository")
        return repo

    def _whoami(self, token, body):
        if not token:
            raise Reply.error(401, "Invalid username or password.")
        orgs = [{"name": name, "roleInOrg": role} for name, role in token.orgs.items()]
        return {"name": token.user, "orgs": orgs, "auth": {"accessToken": {"role": token.role}}}

    def _create_repo(self, token, body):
        values = json.loads(body)
        owner = values["organization"] or self._whoami(token, b"")["name"]
        if not (token and token.writes(owner)):
            raise Reply.error(403, f"You may not create a model under {owner}")
        repo_id = f"{owner}/{values['name']}"
        created = repo_id not in self.repos
        self.repos.setdefault(repo_id, Repo(private=values.get("visibility") == "private"))
        raise Reply({"url": f"{self.url}/{repo_id}"}, 200 if created else 409)

    def _validate_yaml(self, token, body):
        return {}

    def _info(self, token, body, repo_id, revision):
        repo = self._repo(token, repo_id)
        head = repo.history(revision)[-1]
        siblings = [{"rfilename": name, "size": len(content)} for name, content in head.files.items()]
        return {"id": repo_id, "sha": head.sha, "private": repo.private, "gated": repo.gated, "siblings": siblings}

    def _auth_check(self, token, body, repo_id):
        self._repo(token, repo_id, write=True)
        return {}

    def _tree(self, token, body, repo_id, revision):
        files = self._repo(token, repo_id).history(revision)[-1].files
        return [{"type": "file", "path": n, "size": len(c), "oid": _oid(n, c)} for n, c in files.items()]

    def _refs(self, token, body, repo_id):
        branches = self._repo(token, repo_id).branches
        heads = [{"name": n, "ref": f"refs/heads/{n}", "targetCommit": c[-1].sha} for n, c in branches.items()]
        return {"branches": heads, "converts": [], "tags": []}

    def _commits(self, token, body, repo_id, revision):
        return [
            {
                "id": commit.sha,
                "authors": [],
                "date": "2026-01-01T00:00:00.000Z",
                "title": commit.message,
                "message": "",
            }
            for commit in reversed(self._repo(token, repo_id).history(revision))
        ]

    def _create_branch(self, token, body, repo_id, branch):
        repo = self._repo(token, repo_id, write=True)
        if branch in repo.branches:
            raise Reply.error(409, "Reference already exists")
        repo.branches[branch] = repo.history(json.loads(body).get("startingPoint"))
        return {}

    def _create_tag(self, token, body, repo_id, revision):
        repo, tag = self._repo(token, repo_id, write=True), json.loads(body)["tag"]
        if tag in repo.tags:
            raise Reply.error(409, "Tag reference exists already")
        repo.tags[tag] = repo.history(revision)[-1].sha
        return {}

    def _preupload(self, token, body, repo_id, revision):
        present = self._repo(token, repo_id, write=True).history(revision)[-1].files
        return {
            "files": [
                {
                    "path": name,
                    "uploadMode": "lfs" if _is_lfs(name) else "regular",
                    "shouldIgnore": False,
                    "oid": _oid(name, present[name]) if name in present else None,
                }
                for name in (file["path"] for file in json.loads(body)["files"])
            ]
        }

    def _lfs_batch(self, token, body, repo_id):
        self._repo(token, repo_id, write=True)
        objects = json.loads(body)["objects"]
        for item in objects:
            if item["oid"] not in self._lfs:
                item["actions"] = {"upload": {"href": f"{self.url}/lfs/{item['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def _lfs_put(self, token, body, oid):
        if hashlib.sha256(body).hexdigest() != oid:
            raise Reply.error(400, "The content does not match its hash")
        self._lfs[oid] = body
        return {}

    def _commit(self, token, body, repo_id, revision):
        repo = self._repo(token, repo_id, write=True)
        head = repo.history(revision)[-1]
        header, *changes = map(json.loads, body.splitlines())
        if header["value"].get("parentCommit", head.sha) != head.sha:
            raise Reply.error(412, "The branch has moved")
        files = dict(head.files)
        for kind, value in ((change["key"], change["value"]) for change in changes):
            if kind != "deletedFile":
                files[value["path"]] = base64.b64decode(value["content"]) if kind == "file" else self._lfs[value["oid"]]
            elif files.pop(value["path"], None) is None:
                raise Reply.error(404, "A file with this name doesn't exist", "EntryNotFound")
        commit = Commit(header["value"]["summary"], files)
        repo.branches[revision].append(commit)
        return {"commitUrl": f"{self.url}/{repo_id}/commit/{commit.sha}", "commitOid": commit.sha}

    def _resolve(self, token, body, repo_id, revision, name):
        repo = self._repo(token, repo_id)
        if repo.gated and not (token and token.sees(repo_id.split("/")[0])):
            raise Reply.error(403 if token else 401, "Access to this model is restricted", "GatedRepo")
        head = repo.history(revision)[-1]
        if (revision == head.sha and not self.serves_commits) or (name not in head.files and self.unserved):
            raise Reply(b"", 404)
        if name not in head.files:
            missing = Reply.error(404, "Entry not found", "EntryNotFound")
            missing.headers["X-Repo-Commit"] = head.sha
            raise missing
        raise Reply(head.files[name], headers={"X-Repo-Commit": head.sha, "ETag": f'"{_oid(name, head.files[name])}"'})


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(ConnectionError):  # the client gave up, or was killed
            super().handle()

    def serve(self):
        secret = self.headers.get("Authorization", "").removeprefix("Bearer ")
        reply = self.server.hub.answer(f"{self.command} {urlsplit(self.path).path}", secret, self.body())
        if reply:
            self.send_response(reply.status)
            for name, value in (reply.headers | {"Content-Length": str(len(reply.body))}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(reply.body)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def log_message(self, *_):
        pass


def _is_lfs(name):
    return name.endswith((".safetensors", ".bin", ".pt", ".pth"))


def _oid(name, content):
    if _is_lfs(name):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
