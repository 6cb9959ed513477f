"""As much of the Hugging Face Hub's HTTP interface as a model's upload and download use."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private, self.files, self.requests, self.gated = {}, {}, [], set()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send_reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def handle_request(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(self.path)
        match self.path.split("?")[0].split("/")[1:]:
            case ["api", "validate-yaml"]:
                self.send_reply({})
            case ["api", "repos", "create"]:
                request = json.loads(body)
                repo = f"{request['organization']}/{request['name']}"
                status = 409 if repo in hub.files else 200
                private = request.get("private") or request.get("visibility") == "private"
                hub.private.setdefault(repo, private)
                hub.files.setdefault(repo, {})
                self.send_reply({"url": f"{hub.url}/{repo}"}, status)
            case ["api", "models", owner, name, *rest] if f"{owner}/{name}" in hub.files:
                self.handle_repository_request(f"{owner}/{name}", rest, body)
            case [owner, name, "resolve", *_] if f"{owner}/{name}" in hub.gated:
                self.send_reply({}, 403, X_Error_Code="GatedRepo")
            case [_, _, "resolve", "missing", _]:
                self.send_reply({}, 404, X_Error_Code="RevisionNotFound")
            case [owner, name, "resolve", _, file] if f"{owner}/{name}" in hub.files:
                files = hub.files[f"{owner}/{name}"]
                if file not in files:
                    return self.send_reply({}, 404, X_Error_Code="EntryNotFound")
                commit = hashlib.sha1(b"".join(files.values())).hexdigest()
                tag = hashlib.sha1(files[file]).hexdigest()
                self.send_reply(files[file], ETag=f'"{tag}"', X_Repo_Commit=commit)
            case _:
                self.send_reply({}, 404, X_Error_Code="RepoNotFound")

    def handle_repository_request(self, repo, rest, body):
        hub = self.server
        match rest:
            case []:
                siblings = [{"rfilename": name} for name in hub.files[repo]]
                self.send_reply({"id": repo, "private": hub.private[repo], "siblings": siblings})
            case ["preupload", _]:
                plain = {"uploadMode": "regular", "shouldIgnore": False}
                self.send_reply({"files": [file | plain for file in json.loads(body)["files"]]})
            case ["commit", _]:
                for operation in map(json.loads, body.splitlines()[1:]):
                    file = operation["value"]
                    if operation["key"] == "deletedFile":
                        del hub.files[repo][file["path"]]
                    else:
                        hub.files[repo][file["path"]] = base64.b64decode(file["content"])
                self.send_reply({"commitUrl": f"{hub.url}/{repo}/commit/1", "commitOid": "1" * 40})

    do_GET = do_HEAD = do_POST = handle_request


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / ".hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "hf_for_this_test")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
