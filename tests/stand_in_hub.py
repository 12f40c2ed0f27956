"""As much of the Hub's HTTP API as its client needs to upload and download a model, on loopback."""

import base64
import hashlib
import json
import re
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote, urlsplit

REPO = r"([\w.-]+/[\w.-]+)"


class StandInHub(ThreadingHTTPServer):
    token = "stand-in-token"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = defaultdict(dict)  # repository -> path -> bytes
        self.private = {}

    def __enter__(self):
        Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def commit_of(self, repo):
        return hashlib.sha1(repr(self.files[repo]).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        hub, path, body = self.server, urlsplit(self.path).path, self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/validate-yaml":
            return self.reply({})
        if self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            status = 409 if repo in hub.private else 200
            hub.private.setdefault(repo, asked.get("visibility") == "private")
            return self.reply({"url": f"{hub.url}/{repo}"}, status)
        repo, action = re.fullmatch(rf"/api/models/{REPO}/(preupload|commit)/main", path).groups()
        if action == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [{"path": file["path"], **mode} for file in json.loads(body)["files"]]})
        for change in map(json.loads, body.splitlines()):
            if change["key"] == "file":
                hub.files[repo][change["value"]["path"]] = base64.b64decode(change["value"]["content"])
            elif change["key"] == "deletedFile":
                del hub.files[repo][change["value"]["path"]]
        commit = hub.commit_of(repo)
        return self.reply({"commitOid": commit, "commitUrl": f"{hub.url}/{repo}/commit/{commit}"})

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        found = re.fullmatch(rf"(?:/api/models)?/{REPO}(?:/(revision|tree|resolve)/\w+/?(.*))?", path)
        if not found or found[1] not in hub.private:
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        repo, action, name = found.groups()
        files, commit = hub.files[repo], hub.commit_of(repo)
        if action in (None, "revision"):
            siblings = [{"rfilename": name} for name in files]
            return self.reply({"id": repo, "sha": commit, "private": hub.private[repo], "siblings": siblings})
        ids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if action == "tree" and not name:
            return self.reply([{"type": "file", "path": n, "size": len(files[n]), "oid": ids[n]} for n in files])
        if name not in files:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.reply(files[name], headers={"X-Repo-Commit": commit, "ETag": f'"{ids[name]}"'})

    do_HEAD = do_GET
