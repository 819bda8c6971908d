"""A Hub on loopback, which serves models from memory and remembers each request."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_" + "madeUp" * 6
ROUTE = re.compile(r"/(?:api/models/)?([^/]+/[^/]+)/(revision|resolve)/([^/?]+)/?([^?]*)")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # (repository, commit or "main") -> (commit, files)
        self.gated = set()
        self.cut_short = set()  # files of which only half is sent
        self.is_down = False
        self.forbidden = set()  # repositories whose files the token may not read
        self.rate_limited_count = 0  # the next requests, which get HTTP 429
        self.requests = []
        self.downloads = []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def push(self, repo, files):
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.commits[repo, commit] = self.commits[repo, "main"] = commit, files
        return commit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", sent=None, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        if hub.is_down:
            return None  # hangs up
        if hub.rate_limited_count:
            hub.rate_limited_count -= 1
            return self.reply(429, Retry_After=0)
        if not (route := ROUTE.match(self.path)):
            return self.reply(404)
        repo, kind, revision, name = route.groups()
        if (repo, "main") not in hub.commits:
            return self.reply(401, X_Error_Code="RepoNotFound")
        if (repo, revision) not in hub.commits:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        commit, files = hub.commits[repo, revision]
        if kind == "revision":
            siblings = [{"rfilename": name, "size": len(body)} for name, body in files.items()]
            info = {"id": repo, "sha": commit, "siblings": siblings}
            return self.reply(200, json.dumps(info).encode())
        if repo in hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, X_Error_Code="GatedRepo")
        if repo in hub.forbidden:
            return self.reply(403)
        if name not in files:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        body = files[name]
        if header := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return self.reply(206, body[int(header[1]) : int(header[2]) + 1])
        if self.command == "GET":
            hub.downloads.append(name)
        if name in hub.cut_short and self.headers["Range"]:
            return None
        sent = len(body) // 2 if name in hub.cut_short else None
        etag = f'"{hashlib.sha256(body).hexdigest()}"'
        return self.reply(200, body, sent, ETag=etag, X_Repo_Commit=commit)

    do_HEAD = do_GET
