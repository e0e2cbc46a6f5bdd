"""A stand-in for the model hub, on localhost. It has one user, `me`, in the organisation `lab`."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

WRITE_TOKEN, READ_TOKEN = "hf_may_write", "hf_may_read"
_ROLES = {f"Bearer {WRITE_TOKEN}": "write", f"Bearer {READ_TOKEN}": "read"}
_FILE_PATH = re.compile(r"(?:/api)?(?:/models|/datasets)?/([^/]+/[^/]+)/?([\w-]*)/?([^/]*)/?(.*)")


@dataclass
class Repo:
    private: bool
    files: dict[str, bytes] = field(default_factory=dict)


class LocalHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos: dict[str, Repo] = {}
        self.refuses_commits = False
        self.asked: list[str] = []
        self._commits: dict[str, dict[str, bytes]] = {}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def add(self, name, folder, private=False):
        self.repos[name] = Repo(private, {p.name: p.read_bytes() for p in folder.iterdir()})

    def commit_of(self, name, revision="main"):
        """A repository's files decide its commit. Those that were ever seen can be asked for."""
        if revision in self._commits:
            return revision
        files = dict(self.repos[name].files)
        commit = hashlib.sha1(repr([name, files]).encode()).hexdigest()
        self._commits[commit] = files
        return commit

    def answer(self, path, body, role):
        """A status, and bytes or what becomes JSON."""
        self.asked.append(path)
        if path == "/api/whoami-v2":
            user = {
                "name": "me",
                "orgs": [{"name": "lab"}],
                "auth": {"accessToken": {"role": role}},
            }
            return (200, user) if role else (401, {})
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self._create(json.loads(body), role)
        found = _FILE_PATH.fullmatch(path)
        if not found or found[1] not in self.repos:
            return 404, {"error": "RepoNotFound"}
        name, verb, revision, file = found.groups()
        commit = self.commit_of(name, revision)
        repo = Repo(self.repos[name].private, self._commits[commit])
        if verb in ("auth-check", "preupload", "commit") and not _may_write(name, role):
            return 403, {"error": "You have no write access"}
        if verb == "resolve":
            if file not in repo.files:
                return 404, {"error": "EntryNotFound"}
            return 200, repo.files[file]
        if verb in ("tree", "paths-info"):
            if file:
                return 404, {"error": "EntryNotFound"}
            asked = parse_qs(body.decode()).get("paths", repo.files)
            sizes = {path: len(content) for path, content in repo.files.items() if path in asked}
            return 200, [{"type": "file", "path": p, "size": sizes[p], "oid": p} for p in sizes]
        if verb == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [entry | mode for entry in json.loads(body)["files"]]}
        if verb == "commit":
            return self._commit(name, map(json.loads, body.splitlines()))
        siblings = [{"rfilename": path} for path in repo.files]
        return 200, {"id": name, "sha": commit, "private": repo.private, "siblings": siblings}

    def _create(self, asked, role):
        name = f"{asked['organization'] or 'me'}/{asked['name']}"
        if not _may_write(name, role):
            return 403, {"error": "You may not create a model there"}
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, Repo(asked.get("visibility") == "private"))
        return status, {"url": f"{self.url}/{name}"}

    def _commit(self, name, lines):
        if self.refuses_commits:
            return 403, {"error": "The storage limit is reached"}
        files = self.repos[name].files
        for line in lines:
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        commit = self.commit_of(name)
        return 200, {"commitUrl": f"{self.url}/{name}/commit/{commit}", "commitOid": commit}


def _may_write(name, role):
    return role == "write" and name.startswith(("me/", "lab/"))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        role = _ROLES.get(self.headers.get("Authorization"))
        path = unquote(urlsplit(self.path).path)
        status, answer = self.server.answer(path, body, role)
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            status, content = 206, content[int(part[1]) : int(part[2]) + 1]
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", answer["error"])
        if (found := _FILE_PATH.fullmatch(path)) and found[1] in self.server.repos:
            self.send_header("X-Repo-Commit", self.server.commit_of(found[1], found[3]))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass
