"""Downloads, from a server on the loopback interface."""

import base64
import gzip
import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scripts import ROOT, flags, run

from data.errors import UserError
from data.prepare import prepare

TEXT = "Ein Café, bitte.\n" * 500
COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`, after acting out `server.faults`, one a request."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        self.server.secrets.append((self.path, self.headers["Authorization"]))
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault == "stall":
            self.rfile.read(1)  # until the client hangs up
            return
        body = self.server.files.get(path, b"")
        self.send_response(fault if isinstance(fault, int) else 200 if body else 404)
        if fault == "gzip":
            body = gzip.compress(body)
            self.send_header("Content-Encoding", "gzip")
        if fault == 302:
            self.send_header("Location", self.path)
        is_page = fault == "page" or isinstance(fault, int)  # servers send errors and redirects as HTML
        self.send_header("Content-Type", "text/html" if is_page else "application/octet-stream")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("NANOPOS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("data.reading.download.BACKOFF", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.requests = {"/a b.txt": TEXT.encode()}, [], []
        server.secrets = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def text_at(url):
    corpus = prepare(url, "byte", held_out=True)
    return corpus.tokenizer.decode(corpus.val.tokens)


def test_a_file_is_read_by_its_ending(server):
    server.files["/a.jsonl.gz"] = gzip.compress(json.dumps({"text": TEXT}).encode())
    url = f"{server.url}/a.jsonl.gz?download=1"
    assert text_at(url) == TEXT


def test_a_redirect_is_followed(server):
    server.faults.append(302)
    assert text_at(f"{server.url}/a%20b.txt") == TEXT and len(server.requests) == 2


def test_a_download_has_the_permissions_of_any_new_file(server, tmp_path):
    text_at(f"{server.url}/a%20b.txt")
    (download,) = tmp_path.rglob("a_b.txt")
    (tmp_path / "new").touch()
    assert download.stat().st_mode == (tmp_path / "new").stat().st_mode


def test_retries(server, monkeypatch):
    monkeypatch.setattr("data.reading.download.TIMEOUT", 0.5)
    server.faults += [503, 429, "stall", "gzip"]
    assert text_at(f"{server.url}/a%20b.txt") == TEXT and len(server.requests) == 4


@pytest.mark.parametrize(
    "faults, cause",
    [(["cut"], "cannot download"), ([500] * 4, "status 500"), ([404], "status 404"), (["page"], "web page")],
)
def test_a_failure_leaves_nothing_behind(server, tmp_path, faults, cause):
    server.faults += faults
    with pytest.raises(UserError, match=cause):
        text_at(f"{server.url}/a%20b.txt")
    assert len(server.requests) == len(faults)
    assert {path.name for path in tmp_path.glob("cache/downloads/*/*")} <= {".lock"}
    assert text_at(f"{server.url}/a%20b.txt") == TEXT


def test_a_pinned_checksum(server):
    url = f"{server.url}/a%20b.txt#sha256={hashlib.sha256(TEXT.encode()).hexdigest()}"
    server.files["/a b.txt"] = b"something else"
    with pytest.raises(UserError, match="checksum"):
        text_at(url)
    server.files["/a b.txt"] = TEXT.encode()
    assert text_at(url) == text_at(url) == TEXT and len(server.requests) == 2


def test_an_unpinned_file_is_checked_again_and_its_copy_serves_offline(server, tmp_path, capsys):
    url = f"{server.url}/a%20b.txt"
    text_at(url)
    server.faults.append("cut")  # which would show if the body were read again
    assert text_at(url) == TEXT and not capsys.readouterr().err
    server.files["/a b.txt"] = b"a new edition"
    assert text_at(url) == "a new edition"
    server.faults += [500] * 4
    assert text_at(url) == "a new edition" and "the cached copy is used" in capsys.readouterr().err


@pytest.mark.slow
def test_the_secrets_of_a_url_reach_the_server_and_nothing_else(server, tmp_path, text):
    server.files["/a.txt"] = "".join(path.read_text() for path in text.iterdir()).encode()
    url = server.url.replace("//", "//me:MADEUP@") + "/a.txt?token=MADEUP"
    staging = {"WANDB_DATA_DIR": str(tmp_path / "staging")}
    given = flags(data=url, wandb="offline", max_iters=2)
    study = ["--posenc=rope", "--seed=0", "--probes=length", "--samples=2", "--extend=plain"]
    commands = [("train", *given), ("export", "--out_dir=out/exported"), ("ablate", *given, *study)]
    commands += [("eval", "--probes=length", "--samples=2", *more) for more in ([], [f"--data={url}"])]
    shown = [done.out + done.err for done in (run(*command, cwd=tmp_path, env=staging) for command in commands)]
    assert "MADEUP" in server.secrets[0][0] and base64.b64decode(server.secrets[0][1].split()[1]) == b"me:MADEUP"
    assert list(tmp_path.glob("out/*/wandb/*/*.wandb")) and "MADEUP" not in "".join(shown)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if "MADEUP" in str(path) or b"MADEUP" in path.read_bytes()] == []
    with pytest.raises(UserError, match="cannot download") as refusal:
        prepare(url.replace("a.txt", "absent.txt"))
    assert "MADEUP" not in str(refusal.value)


@pytest.mark.slow
def test_hub_data_sets(server, tmp_path):
    repo = "datasets/HuggingFaceFW/fineweb-edu"
    tree = []
    for name, text in {"000_00000.parquet": "first ", "001_00000.parquet": "second "}.items():
        pq.write_table(pa.table({"text": [text[:-2] + f"{i:02}" for i in range(50)]}), tmp_path / name)
        server.files[f"/{repo}/resolve/{COMMIT}/sample/10BT/{name}"] = raw = (tmp_path / name).read_bytes()
        tree.append({"type": "file", "path": f"sample/10BT/{name}", "size": len(raw), "oid": "0" * 40})
    server.files[f"/api/{repo}/revision/main"] = json.dumps({"id": repo, "sha": COMMIT}).encode()
    server.files[f"/api/{repo}/tree/{COMMIT}"] = json.dumps(tree).encode()

    # The Hub client reads its settings on import, so it gets a process of its own.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    env |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}

    def prepared(data, tokenizer="byte"):
        command = [sys.executable, "-m", "data.prepare", f"--data={data}", f"--tokenizer={tokenizer}"]
        return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)

    def tokens(data):
        result = prepared(data)
        assert result.returncode == 0, result.stderr
        return sum(json.loads(result.stdout)[f"{split}_tokens"] for split in ("train", "val"))

    assert tokens("fineweb-edu") == 50 * 7
    assert tokens(f"hf://{repo}/sample/10BT/*.parquet") == 50 * 7 + 50 * 8
    missing = prepared("hf://datasets/nobody/nothing/a.txt")
    assert missing.returncode == 2 and "cannot download hf://datasets/nobody/nothing" in missing.stderr
    server.faults.append(500)
    offline = prepared("fineweb-edu")
    assert offline.returncode == 0 and "cached copy is used" in offline.stderr
    no_vocabulary = prepared("fineweb-edu", "gpt2")
    assert no_vocabulary.returncode == 2 and "--tokenizer=bpe" in no_vocabulary.stderr


def test_a_hub_url_without_files():
    with pytest.raises(UserError, match="OWNER/NAME/PATH"):
        prepare("hf://datasets/owner/name")
