"""This module downloads texts, and keeps the secrets in a URL out of everything that is stored or shown."""

import json
import re
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from data.errors import UserError, notice, progress
from data.files import cache_dir, digest, file_digest, replacing, waiting_for, write_json

TIMEOUT = 30.0  # a download fails after this many seconds of silence
BACKOFF = 1.0  # the waits between tries grow from this many seconds
HUB_URL = re.compile(r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<pattern>.+?)/?")
HIDDEN = "?hidden-"


def without_secrets(text: str) -> str:
    """Take the user and the password out of each URL in the text, and put a hash in place of its query."""
    text = re.sub(r"(?i)(https?://)[^/\s]*@", r"\1", text)
    query = r"(?i)(https?://[^\s?#]*)\?(?!hidden-)([^\s#,]+)"
    return re.sub(query, lambda match: match[1] + HIDDEN + digest(match[2])[:8], text)


class Address(str):
    """An address is a value of --data without any password or query. Only a download reads it as it was `given`."""

    given: str

    def __new__(cls, text: str) -> Self:
        address = super().__new__(cls, without_secrets(text))
        address.given = getattr(text, "given", text)
        return address


def download(url: str) -> Path:
    """Return the cached copy of a file. Unless #sha256=HEX pins it, first ask the server whether it has changed."""
    url = Address(url)
    name = unquote(re.split("[?#]", url)[0].rpartition("/")[2])  # its ending gives the format
    name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-80:].strip(".") or "download"
    path = cache_dir() / "downloads" / digest(url) / name
    sha256 = url.partition("#sha256=")[2].lower()
    if path.exists() and (sha256 or HIDDEN in url.given):  # a stored run's address no longer has its query
        return path
    try:
        with waiting_for(path.parent):
            update_copy(url, path, sha256)
    except OSError as error:  # requests raises these too, with messages that repeat the address
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"status {status}" if status else type(error).__name__
        if not path.exists():
            raise UserError(f"cannot download {url} ({cause}): check the URL, the connection and the disk") from None
        notice(f"cannot check {url} for changes ({cause}), so the cached copy is used")
    return path


def update_copy(url: Address, path: Path, sha256: str) -> None:
    """Download the file, unless the server describes it as it did when the copy was made."""
    import requests
    from requests.adapters import HTTPAdapter
    from urllib3 import Retry

    retry = Retry(3, backoff_factor=BACKOFF, status_forcelist=(408, 429, 500, 502, 503, 504), raise_on_status=False)
    with requests.Session() as session:
        for prefix in ("http://", "https://"):
            session.mount(prefix, HTTPAdapter(max_retries=retry))
        response = session.get(url.given, stream=True, timeout=TIMEOUT)
        response.raise_for_status()
        if "text/html" in response.headers.get("Content-Type", "") and path.suffix not in (".html", ".htm"):
            raise UserError(f"{url} is a web page: give the URL of the raw file")
        version = [response.headers.get(name) for name in ("ETag", "Last-Modified", "Content-Length")]
        stamp = path.with_name(".version")
        if any(version[:2]) and path.exists() and stamp.exists() and json.loads(stamp.read_bytes()) == version:
            return
        with replacing(path) as file, progress("downloading", "B", response.raw.length_remaining) as bar:
            for block in response.iter_content(1 << 16):
                bar.update(file.write(block))
            file.flush()
            if sha256 and file_digest(Path(file.name)) != sha256:
                raise UserError(f"{url} failed its checksum: the file has changed, or the hash is wrong")
        write_json(stamp, version)


def download_data_set(url: str) -> list[Path]:
    """Return a file, folder or glob of a data set on Hugging Face, from that library's cache."""
    from huggingface_hub import HfApi
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    match = HUB_URL.fullmatch(url)
    if not match:
        raise UserError(f"{url} names no files: write hf://datasets/OWNER/NAME/PATH, where PATH may be a glob")
    repo, pattern = match["repo"], match["pattern"]
    revision = unquote(match["revision"] or "main")
    patterns = [pattern, pattern.replace("**/", ""), f"{pattern}/*"]
    is_offline = False
    try:  # the Hub client's errors share no base class
        HfApi().dataset_info(repo, revision=revision, timeout=TIMEOUT, expand=["sha"])
    except Exception as error:
        notice(f"cannot check {url} for changes ({type(error).__name__}), so any cached copy is used")
        is_offline = True
    try:
        options = {"repo_type": "dataset", "revision": revision, "local_files_only": is_offline}
        folder = Path(HfApi().snapshot_download(repo, allow_patterns=patterns, **options))  # type: ignore
    except Exception as error:
        raise UserError(
            f"cannot download {url} ({type(error).__name__}): check the URL and the connection. "
            "A private or gated data set needs `hf auth login`"
        ) from None
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file()]
    files = [folder / name for name in filter_repo_objects(names, allow_patterns=patterns)]
    if not files:
        raise UserError(f"no file in the data set {repo} matches {pattern}: check the path")
    return files
