"""Fetches published files. A file appears only once it is whole and has the right checksum."""

import hashlib
from collections.abc import Iterator, Sequence
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from tqdm import tqdm

from needle.utils.files import replace_file

SECONDS_TO_WAIT = 60  # for a server that sends nothing


def _checked_chunks(url: str, algorithm: str, checksum: str, progress: bool) -> Iterator[bytes]:
    digest, name = hashlib.new(algorithm, usedforsecurity=False), url.rpartition("/")[2]
    with (
        urlopen(url, timeout=SECONDS_TO_WAIT) as response,
        tqdm(
            desc=name, total=response.length, unit="B", unit_scale=True, disable=not progress
        ) as bar,
    ):
        while chunk := response.read(1 << 16):
            digest.update(chunk)
            bar.update(len(chunk))
            yield chunk
        if response.length:
            raise OSError(f"the connection closed {response.length} bytes before the end")
    if not digest.hexdigest().startswith(checksum):
        raise OSError(f"its {algorithm} is {digest.hexdigest()}, where {checksum} was expected")


def download(
    urls: Sequence[str], target: Path, algorithm: str, checksum: str | None, progress: bool = True
) -> None:
    """Fetch `target` from the first of `urls` that works, unless it is already there and intact.

    `checksum` is the start of the file's hexadecimal digest.
    """
    checksum, failures = checksum or "", []
    if target.is_file():
        digest = hashlib.new(algorithm, target.read_bytes(), usedforsecurity=False)
        if digest.hexdigest().startswith(checksum):
            return
    target.parent.mkdir(parents=True, exist_ok=True)
    for url in urls:
        try:
            return replace_file(target, _checked_chunks(url, algorithm, checksum, progress))
        except (OSError, HTTPException) as error:
            failures.append(f"from {url}: {error}")
    raise RuntimeError(
        f"cannot download {target.name} {'; nor '.join(failures)}. Try again, or fetch it "
        f"yourself and put it in {target.parent}"
    )
