"""Remote files, fetched once and then read from the disk."""

import json
import re
import sys
import time
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from data.cache import cache_dir, digest, locked, write_json
from data.errors import UserError, notice

T = TypeVar("T")

TIMEOUT = 30.0  # seconds of silence
WAITS = (1.0, 2.0, 4.0)  # seconds before each new try
HUB_URL = re.compile(r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<pattern>.+?)/?")


def fetch_url(url: str) -> Path:
    """A URL that ends in #sha256=HEX is checked against that hash."""
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise UserError(f"{url} is not a valid URL ({error}): check it") from None
    path = cache_dir() / "downloads" / digest(url) / _file_name(parts.path)
    sha256 = parts.fragment.partition("sha256=")[2]
    if not path.exists():  # a finished download needs no lock, so a read-only cache still serves
        with locked(path.parent):
            if not path.exists():  # another process may have fetched it while this one waited
                _retry(url, lambda: _download(url, path, sha256))
    return path


def _file_name(url_path: str) -> str:
    """A name that any file system takes. Its ending is kept, because that gives the format."""
    name = unquote(url_path.rpartition("/")[2])
    name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
    return name[-80:].strip(".") or "download"


def _download(url: str, path: Path, sha256: str) -> None:
    """`path` appears only when it is whole and checked."""
    import pooch
    import requests

    def refuse_web_page(response: requests.Response, **_: Any) -> None:
        is_page = response.status_code == 200 and "text/html" in response.headers.get("Content-Type", "")
        if is_page and path.suffix not in (".html", ".htm"):
            raise UserError(f"{url} is a web page: give the URL of the raw file")

    store = pooch.create(path.parent, base_url="", registry={path.name: sha256 or None}, urls={path.name: url})
    downloader = pooch.HTTPDownloader(
        progressbar=sys.stderr.isatty(), chunk_size=1 << 16, timeout=TIMEOUT, hooks={"response": refuse_web_page}
    )
    try:
        store.fetch(path.name, downloader=downloader)
    except requests.RequestException:  # some of these are ValueErrors too
        raise
    except ValueError as error:
        raise UserError(f"{url} failed its checksum or is not a valid URL: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # pooch makes it private, but a cache may be shared


def fetch_hub(url: str) -> list[Path]:
    """A file, folder or glob of a data set. The files go to Hugging Face's cache, and their list to ours."""
    match = HUB_URL.fullmatch(url)
    if not match:
        raise UserError(f"{url} names no files: write hf://datasets/OWNER/NAME/PATH, where PATH may be a glob")
    revision = unquote(match["revision"]) if match["revision"] else None
    listing = cache_dir() / "downloads" / digest(url) / "files.json"
    with locked(listing.parent):
        files = json.loads(listing.read_bytes()) if listing.exists() else []
        if not files or not all(Path(file).exists() for file in files):
            notice(f"downloading {url}")
            files = _retry(url, lambda: _download_hub(match["repo"], revision, match["pattern"]))
            write_json(listing, files)
    return [Path(file) for file in files]


def _download_hub(repo: str, revision: str | None, pattern: str) -> list[str]:
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile  # version 1.0 does not have it at the top level

    api = HfApi()
    # Listing has no timeout of its own: this call finds out first whether the Hub answers, and fixes the commit.
    commit = api.dataset_info(repo, revision=revision, timeout=TIMEOUT, expand=["sha"]).sha
    # Listing all of a large data set takes minutes, so list only the folder before the first wildcard.
    literal_start = re.split(r"[*?\[]", pattern)[0]
    folder = literal_start.rpartition("/")[0]
    tree = api.list_repo_tree(repo, folder or None, recursive=True, revision=commit, repo_type="dataset")
    names = sorted(item.path for item in tree if isinstance(item, RepoFile) and _matches(item.path, pattern))
    if not names:
        raise UserError(f"no file in the data set {repo} matches {pattern}: check the path")
    return [str(api.hf_hub_download(repo, name, revision=commit, repo_type="dataset")) for name in names]


def _matches(name: str, pattern: str) -> bool:
    if any(part.startswith(".") for part in name.split("/")):
        return False
    without_subfolders = pattern.replace("**/", "")
    as_folder = pattern + "/*"
    return any(fnmatchcase(name, glob) for glob in (pattern, without_subfolders, as_folder))


def _retry(url: str, attempt: Callable[[], T]) -> T:
    """Not pooch's retries: they would repeat a 404 or a wrong checksum, and cannot serve the Hub client."""
    waits = list(WAITS)
    while True:
        try:
            return attempt()
        except UserError:
            raise
        except Exception as error:  # the errors of requests and of the Hub client share no base class
            cause = _describe(error)
            if not waits or _is_permanent(error):
                advice = "check the URL and the connection"
                if url.startswith("hf://"):
                    advice += "; a private or gated data set needs `hf auth login`"
                raise UserError(f"cannot download {url} ({cause}): {advice}") from None
            wait = waits.pop(0)
            notice(f"download failed ({cause}); trying again in {wait:g} s")
            time.sleep(wait)


def _http_status(error: Exception) -> int:
    """0 if no server answered."""
    response = getattr(error, "response", None)
    return getattr(response, "status_code", 0)


def _describe(error: Exception) -> str:
    status = _http_status(error)
    if status:
        return f"status {status}"
    return getattr(error, "strerror", None) or type(error).__name__


def _is_permanent(error: Exception) -> bool:
    if isinstance(error, ValueError):  # a malformed URL or name
        return True
    status = _http_status(error)
    return 400 <= status < 500 and status not in (408, 429)  # those two ask the client to come back later
