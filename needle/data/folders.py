"""Finds the four files of a set like MNIST, in the folders that its downloads come in."""

import re
import zlib
from pathlib import Path

_NAME = re.compile(r"(?P<prefix>\w.*)?(train|t10k|test)-(images|labels)[-.]idx[13]-ubyte(\.gz)?")


def _set_of(file: Path) -> tuple[Path, str] | None:
    """The folder and the prefix, such as "emnist-letters-", that a set's files share."""
    if not (name := _NAME.fullmatch(file.name)) or not file.is_file():
        return None
    is_wrapped = _NAME.fullmatch(file.parent.name)  # Kaggle gives each file a folder of its name
    return file.parents[1] if is_wrapped else file.parent, name["prefix"] or ""


def _only_set(root: Path) -> tuple[Path, str]:
    for depths in [""], ["", "*/", "*/*/"]:
        files = sorted(file for depth in depths for file in root.glob(f"{depth}*-ubyte*"))
        sets = {found: file for file in files if (found := _set_of(file))}
        if (root, "") in sets:
            return root, ""
    if not sets:
        raise FileNotFoundError(
            f"no file like train-images-idx3-ubyte is in {root}, or up to two folders below it; "
            "if the set is in a zip or tar archive, unpack that first"
        )
    if len(sets) > 1:
        examples = ", ".join(map(str, sets.values()))
        raise ValueError(f"{root} holds {len(sets)} sets; choose by giving one file: {examples}")
    return next(iter(sets))


def _checksum(file: Path) -> bytes:
    """Of the contents, gzipped or not. gzip keeps theirs just before its last four bytes."""
    data = file.read_bytes()
    return data[-8:-4] if data[:2] == b"\x1f\x8b" else zlib.crc32(data).to_bytes(4, "little")


def _find(folder: Path, stems: list[str], suffix: str, given: Path) -> Path:
    """Of several spellings, the one most like that of the file `given`, if it is one."""
    names = [f"{s}{joint}{suffix}{end}" for s in stems for joint in "-." for end in (".gz", "")]
    paths = [folder / wrapper / name for wrapper in ("", *names) for name in names]
    if not (found := [path for path in paths if path.is_file()]):
        raise FileNotFoundError(
            f"{folder} lacks a file of its set, all four of which must be in one folder; "
            f"tried {', '.join(names)}"
        )
    are_rival_labels = "idx1" in suffix and len(found) > 1  # which tell sets apart, and are small
    if are_rival_labels and given.is_dir() and len(set(map(_checksum, found))) > 1:
        examples = ", ".join(map(str, found))
        raise ValueError(f"{folder} holds sets that differ; choose by giving one file: {examples}")

    def likeness(path: Path) -> tuple[bool, ...]:
        same_joint = (".idx" in path.name) == (".idx" in given.name)
        same_place = (path.parent == folder) == (given.parent == folder)
        return same_joint, same_place, path.name.endswith(".gz") == given.name.endswith(".gz")

    return max(found, key=likeness) if given.is_file() else found[0]


def find_idx_files(path: Path) -> list[tuple[Path, Path]]:
    """The training images and labels, then the test ones, of the set below or beside `path`."""
    if not path.exists():
        raise FileNotFoundError(f"there is no folder {path}")
    folder, prefix = _set_of(path) or _only_set(path)
    return [
        (
            _find(folder, [f"{prefix}{part}-images" for part in spellings], "idx3-ubyte", path),
            _find(folder, [f"{prefix}{part}-labels" for part in spellings], "idx1-ubyte", path),
        )
        for spellings in (["train"], ["t10k", "test"])
    ]
