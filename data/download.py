"""Remote files, fetched once and then read from the disk."""

import json
import re
import time
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO, TypeVar
from urllib.parse import unquote, urlsplit

from data.cache import cache_dir, digest, file_digest, locked, write_json, writing
from data.errors import UserError, notice

T = TypeVar("T")

TIMEOUT = 30.0  # seconds of silence
WAITS = (1.0, 2.0, 4.0)  # seconds before each new try


def fetch_url(url: str) -> Path:
    """An address that ends in #sha256=HEX is checked against that hash."""
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise UserError(f"{url} is not a valid address ({error}): check it") from None
    name = re.sub(r"[^\w.-]", "_", unquote(parts.path.rpartition("/")[2]), flags=re.ASCII)[-80:].strip(".")
    path = cache_dir() / "downloads" / digest(url) / (name or "download")  # the name's ending gives the format
    if not path.exists():
        with locked(path.parent):
            if not path.exists():
                with writing(path) as file:
                    _retry(url, lambda: _download(url, name, file))
                    file.flush()
                    pinned = parts.fragment.partition("sha256=")[2].lower()
                    if pinned and pinned != (found := file_digest(Path(file.name))):
                        raise UserError(f"{url} has another checksum, {found}: the file has changed or is damaged")
    return path


def _retry(url: str, attempt: Callable[[], T]) -> T:
    notice(f"downloading {url.partition('#')[0]}")
    waits = list(WAITS)
    while True:
        try:
            return attempt()
        except UserError:
            raise
        except Exception as error:  # the errors of requests and of the Hub client share no base class
            status = getattr(getattr(error, "response", None), "status_code", 0)
            cause = f"status {status}" if status else getattr(error, "strerror", None) or type(error).__name__
            final = isinstance(error, ValueError) or (400 <= status < 500 and status not in (408, 429))
            if final or not waits:
                login = "; a private or gated data set needs `hf auth login`" if url.startswith("hf://") else ""
                raise UserError(f"cannot download {url} ({cause}): check the address and connection{login}") from None
            notice(f"download failed ({cause}); trying again in {waits[0]:g} s")
            time.sleep(waits.pop(0))


def _download(url: str, name: str, file: BinaryIO) -> None:
    import requests
    from tqdm import tqdm

    file.seek(0)
    file.truncate()
    with requests.get(url, stream=True, timeout=TIMEOUT) as response:
        response.raise_for_status()
        if "text/html" in response.headers.get("Content-Type", "") and not name.endswith((".html", ".htm")):
            raise UserError(f"{url} is a web page: give the address of the raw file")
        size = int(response.headers.get("Content-Length", 0))
        with tqdm(desc=name, total=size, unit="B", unit_scale=True, leave=False, disable=None) as bar:
            for block in response.iter_content(1 << 16):
                file.write(block)
                bar.update(response.raw.tell() - bar.n if size else len(block))
        if response.raw.tell() < size:  # urllib3 before version 2 takes a dropped connection for the end of the file
            raise requests.ConnectionError


def fetch_hub(url: str) -> list[Path]:
    """A file, folder or glob of a data set. The files go to Hugging Face's cache, and their list to ours."""
    match = re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/(.+?)/?", url)
    if not match:
        raise UserError(f"{url} names no files: write hf://datasets/OWNER/NAME/PATH, where PATH may be a glob")
    listing = cache_dir() / "downloads" / digest(url) / "files.json"
    with locked(listing.parent):
        files = json.loads(listing.read_bytes()) if listing.exists() else []
        if not files or not all(Path(file).exists() for file in files):
            files = _retry(url, lambda: _download_hub(match[1], match[2] and unquote(match[2]), match[3]))
            write_json(listing, files)
    return [Path(file) for file in files]


def _download_hub(repo: str, revision: str | None, pattern: str) -> list[str]:
    from huggingface_hub import HfApi, RepoFile

    api = HfApi()
    # Listing has no timeout of its own: this call finds out first whether the Hub answers, and fixes the commit.
    commit = api.dataset_info(repo, revision=revision, timeout=TIMEOUT, expand=["sha"]).sha
    folder = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]  # listing all of a large data set takes minutes
    tree = api.list_repo_tree(repo, folder or None, recursive=True, revision=commit, repo_type="dataset")
    names = sorted(item.path for item in tree if isinstance(item, RepoFile) and "/." not in "/" + item.path)
    globs = (pattern, pattern.replace("**/", ""), pattern + "/*")
    if not (names := [name for name in names if any(fnmatchcase(name, glob) for glob in globs)]):
        raise UserError(f"no file in the data set {repo} matches {pattern}: check the path")
    return [str(api.hf_hub_download(repo, name, revision=commit, repo_type="dataset")) for name in names]
