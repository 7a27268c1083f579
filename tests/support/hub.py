"""A mock Hugging Face Hub on the loopback interface."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import unquote, urlparse

from gpiqa_ort.benchmark.languages import get_known_languages
from gpiqa_ort.benchmark.official import Release


def make_benchmark_files(split, row_count=2):
    """Return files with the layout of the benchmark's repository, and synthetic items."""
    choice_count = 2 if split == "nonparallel" else 4
    header = [
        "prompt",
        *(f"solution{index}" for index in range(choice_count)),
        "label",
        "language",
        "example_id",
    ]
    language_codes = sorted(
        get_known_languages(), key=lambda code: get_known_languages()[code].model_labelled
    )
    language_counts = (
        {"data": 131} if choice_count == 4 else {"data": 136, "data_v0p1": 116, "unsampled_full": 5}
    )
    files = {"README.md": b"synthetic"}
    for directory, language_count in language_counts.items():
        for code in language_codes[:language_count]:
            lines = [header] + [
                [
                    f"{directory} {code} {row}",
                    *(f"solution {index}" for index in range(choice_count)),
                    str(row % 2),
                    code,
                    f"q{row}_{code}",
                ]
                for row in range(row_count)
            ]
            files[f"{directory}/{split}_{code}.tsv"] = "".join(
                "\t".join(cells) + "\n" for cells in lines
            ).encode()
    return files


class MockHub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.repositories = {}
        self.downloads = []
        self.unavailable = set()  # file names that fail; "" is the repository listing

    def add_benchmark(self, split):
        release = Release.from_options(split, None)
        self.repositories["datasets", release.repository] = (
            release.revision,
            make_benchmark_files(split),
        )
        return self.repositories["datasets", release.repository][1]

    def add_model(self, name, files):
        self.repositories["models", name] = "c0ffee".ljust(40, "0"), files

    def get_environment(self, home):
        return {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": home,
            "NO_PROXY": "127.0.0.1",
        }


class _RequestHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        if match := re.fullmatch(r"/api/(\w+)/([^/]+/[^/]+)(?:/revision/(\w+))?()", path):
            repository_type, name, revision, file_name = match.groups()
        else:
            repository_type, name, revision, file_name = re.fullmatch(
                r"/(?:(datasets)/)?([^/]+/[^/]+)/resolve/(\w+)/(.+)", path
            ).groups()
        commit, files = self.server.repositories.get(
            (repository_type or "models", name), (None, {})
        )
        if not commit or revision not in {None, "main", commit}:
            error = "RevisionNotFound" if commit else "RepoNotFound"
            return self._send_response(404, b"{}", {"X-Error-Code": error})
        if file_name in self.server.unavailable:
            return self._send_response(400 if file_name else 503, b"{}", {})
        if file_name and self.command == "GET":
            self.server.downloads.append(file_name)
        listing = {"id": name, "sha": commit, "siblings": [{"rfilename": key} for key in files]}
        body = files[file_name] if file_name else json.dumps(listing).encode()
        self._send_response(
            200, body, {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "X-Repo-Commit": commit}
        )

    do_HEAD = do_GET

    def _send_response(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serve_mock_hub():
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()
