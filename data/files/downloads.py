"""Keeps a local copy of the data at an fsspec URL."""

import glob
import json
import os
import re
import time
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from pathlib import Path, PurePosixPath
from typing import Any

from ...errors import TransientError, TuneyardError, UserError
from ...store.cache import DOWNLOAD_VERSIONS, DOWNLOADS
from ...store.disk import disk_full, is_disk_full
from ...store.files import (
    file_hash,
    link_or_copy,
    locked,
    new_folder,
    remove_folder,
    remove_partials,
    value_hash,
    write_text,
)
from .file_kinds import row_files

# What the file systems call the time of a file's last change, and any mark of its version, in lower case.
_TIME_KEYS = ("mtime", "lastmodified", "last-modified", "last_modified", "updated", "created")
_VERSION_KEYS = {"etag", "md5hash", "content-md5", "generation", "blob_id", "modify", *_TIME_KEYS}
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_PACKAGES |= {"http": "aiohttp", "https": "aiohttp", "sftp": "paramiko", "ssh": "paramiko"}
# What changes each time that a URL is signed. The rest of its query may choose the rows.
_SIGNATURE = re.compile(r"[?&]([\w-]*(sig|signature|token)|x-(amz|goog)-[\w-]+|expires|s[et])=[^&]*", re.IGNORECASE)
_COPIES_KEPT = 2  # a run that began before the data changed may still be reading the older one


def shown_url(url: str) -> str:
    """Without the password, and without the query, where a signed URL has its secret."""
    url = re.sub(r"(?<=://)[^/]*@", "", url)
    return re.sub(r"\?.*", "", url) if re.search(r"https?://|\?.*=", url, re.IGNORECASE) else url


def download(url: str, split: str, cache: Path, documents: bool = False) -> tuple[Path, str]:
    """The copy, a file or a folder, and the URL that it stands for."""
    filesystem, path = _open(url, split)
    home = cache / DOWNLOADS / value_hash(_SIGNATURE.sub("", url))
    with locked(home / ".lock", shown_url(url)):
        remove_partials(home)
        try:
            files, is_file = _listing(filesystem, path, url, documents)
            copy = _copy(filesystem, files, home)
        except Exception as error:  # each file system has exceptions of its own
            raise (disk_full([cache]) if is_disk_full(error) else _explained(error, url, split)) from None
        os.utime(copy)
        for old in _copies(home)[_COPIES_KEPT:]:
            remove_folder(old)
    if is_file:
        return copy / next(iter(files)), shown_url(url)
    return copy, _above_pattern(shown_url(url))


def _open(url: str, split: str) -> tuple[Any, str]:
    import fsspec

    protocol = url.partition("://")[0]
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
        filesystem.invalidate_cache()  # a listing kept from an earlier run in this process would hide new files
    except ImportError as error:
        package = _PACKAGES.get(protocol) or getattr(error.__cause__, "name", None) or f"fsspec[{protocol}]"
        raise UserError(f"data.{split}: {protocol}:// needs another package. Run: pip install {package}") from None
    except ValueError:
        raise UserError(f"data.{split}: {shown_url(url)} is not a URL that fsspec knows. Check its start.") from None
    except Exception as error:
        raise _explained(error, url, split) from None
    return filesystem, path


def _listing(filesystem: Any, path: str, url: str, documents: bool) -> tuple[dict[str, dict[str, Any]], bool]:
    """The files to copy, by their path in the copy; and whether `path` is itself a file."""
    is_web = path.startswith(("http://", "https://"))
    if glob.has_magic(path.partition("?")[0] if is_web else path):
        root, listed = _above_pattern(path), filesystem.glob(path, detail=True)
        for folder in [name for name, info in listed.items() if info["type"] == "directory"]:
            listed |= filesystem.find(folder, detail=True)
    elif not (is_web and path.endswith("/")) and (info := filesystem.info(path))["type"] != "directory":
        name = PurePosixPath(shown_url(url)).name
        return {name.lstrip(".") or "data": info | {"name": path}}, True
    else:
        root, listed = path.rstrip("/"), filesystem.find(path, detail=True)
    files = {name.removeprefix(root).lstrip("/"): name for name, info in listed.items() if info["type"] == "file"}
    names = [str(name) for name in row_files(map(PurePosixPath, files), documents)]
    # A web server's index gives names only.
    details = {name: filesystem.info(files[name]) if is_web else listed[files[name]] for name in names}
    return {name: info | {"name": files[name]} for name, info in details.items()}, False


def _above_pattern(path: str) -> str:
    return re.sub(r"/[^/]*[*?[].*", "", path).rstrip("/")


def _copy(filesystem: Any, files: dict[str, dict[str, Any]], home: Path) -> Path:
    """A folder with today's files. Those that have not changed are links into the last copy."""
    last = next(iter(_copies(home)), home)
    known = json.loads((last / DOWNLOAD_VERSIONS).read_bytes()) if (last / DOWNLOAD_VERSIONS).is_file() else {}
    versions = {name: _version(info) for name, info in files.items()}
    unchanged = {name for name in files if versions[name] and known.get(name) == versions[name]}
    unchanged = {name for name in unchanged if (last / name).is_file()}
    if last != home and unchanged == set(known) == set(files):
        return last
    with new_folder(home / ".incoming") as folder:
        for name, info in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if name in unchanged:
                link_or_copy(last / name, folder / name)
            else:
                filesystem.get_file(info["name"], str(folder / name))
                os.utime(folder / name, (time.time(), _modified(info)))
        write_text(folder / DOWNLOAD_VERSIONS, json.dumps(versions))
        copy = home / value_hash({name: versions[name] or file_hash(folder / name) for name in files})
    remove_folder(copy)
    return (home / ".incoming").rename(copy)


def _version(info: dict[str, Any]) -> str | None:
    """None when the server gives only a size, which an edit can leave as it was."""
    marks = {key: str(value) for key, value in info.items() if key.lower() in _VERSION_KEYS and value}
    return value_hash(marks, info.get("size")) if marks else None


def _modified(info: dict[str, Any]) -> float:
    """Seconds since 1970, or 0 when the server does not tell."""
    values = {key.lower(): value for key, value in info.items()}
    value = next(filter(None, map(values.get, _TIME_KEYS)), 0)
    for parse in (datetime.fromisoformat, parsedate_to_datetime) if isinstance(value, str) else ():
        with suppress(ValueError):
            return parse(str(value)).timestamp()
    return value.timestamp() if isinstance(value, datetime) else value if isinstance(value, int | float) else 0


def _copies(home: Path) -> list[Path]:
    """The most recently used first."""
    return sorted(home.glob("[!.]*"), key=lambda copy: copy.stat().st_mtime_ns, reverse=True)


def _explained(error: Exception, url: str, split: str) -> TuneyardError:
    """The library's own words are left out: they may repeat the URL with its secret."""
    where = f"data.{split}: {shown_url(url)}"
    # fsspec reports every failure of a web server, even a refused connection, as a missing file.
    cause = (error.__cause__ or error) if isinstance(error, FileNotFoundError) and url.startswith("http") else error
    status = getattr(cause, "status", None) or getattr(cause, "code", None)
    if status in (401, 403) or isinstance(cause, PermissionError) or "Credentials" in type(cause).__name__:
        return UserError(f"{where} may not be read. Check the credentials in the environment, and their rights.")
    if status in (400, 404, 410) or isinstance(cause, FileNotFoundError | ValueError):
        return UserError(f"{where} does not exist. Check the URL.")
    return TransientError(f"{where} could not be downloaded ({status or type(cause).__name__}). Try again later.")
