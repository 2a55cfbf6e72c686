"""Feeds damaged files to a reader, under a memory cap: only clear errors may come out.

Usage: fuzz_readers.py idx|checkpoint|pytorch|csv FILES [SECONDS]
"""

import collections
import gzip
import io
import json
import pickle
import pickletools
import random
import resource
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np

import needle as ndl
import needle.torch
from needle.apps import csv_regression
from needle.apps.common import checkpoints
from needle.apps.tabular import dataset, features
from needle.utils import trees

rng = random.Random(0)
EDGES = [0, 1, 2, 255, 2049, 2051, 2**15, 2**24, 2**30, 2**31, 2**32 - 1]
VALUES = [
    *EDGES,
    -1,
    2**63,
    10**400,
    0.5,
    None,
    True,
    "",
    "BF16",
    "F16",
    "F8_E4M3",
    "C64",
    "BOOL",
    "I32",
]
VALUES += [
    [],
    {},
    [[]],
    [0, 2**62],
    [1] * 40,
    {"tensor": "model/0.bias"},
    {"dict": [[[], 1]]},
    {"list": []},
]


def damage_bytes(data):
    data = bytearray(data)
    for _ in range(rng.randrange(1, 4)):
        at = rng.randrange(rng.choice([16, len(data) + 1]))
        insert = rng.choice(
            [b"", rng.randbytes(1), rng.choice(EDGES).to_bytes(4, "big"), data[:at]]
        )
        data[at : at + rng.choice([0, len(insert), len(insert), 1, len(data)])] = insert
    return bytes(data)


def damage_json(value):
    if not isinstance(value, list | dict) or not value or rng.random() < 0.07:
        return rng.choice(VALUES)
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    if rng.random() < 0.05:
        del value[key]
    else:
        value[key] = damage_json(value[key])
    return value


def idx(path):
    labels = path.with_name("labels")
    good = {path: np.array([2051, 3, 4, 4], ">u4").tobytes() + bytes(range(48))}
    good[labels] = np.array([2049, 3], ">u4").tobytes() + bytes(3)
    ways = [
        damage_bytes,
        lambda x: gzip.compress(damage_bytes(x)),
        lambda x: damage_bytes(gzip.compress(x, mtime=0)),
    ]

    def attempt():
        victim = rng.choice(list(good))
        for file, data in good.items():
            file.write_bytes(rng.choice(ways)(data) if file == victim else data)
        ndl.data.parse_mnist(path, labels)

    return attempt


def checkpoint(path):
    def parts():
        model = ndl.nn.Sequential(ndl.nn.Linear(2, 2), ndl.nn.BatchNorm1d(2))
        optimizer = ndl.optim.Adam(model.parameters())
        return {"model": model, "optimizer": optimizer, "schedule": ndl.optim.StepLR(optimizer, 1)}

    checkpoints.save(path, {"--lr": 1}, parts(), [[0.5]])
    good = path.read_bytes()
    end = 8 + int.from_bytes(good[:8], "little")

    def attempt():
        header = json.loads(good[8:end])
        metadata, way = header["__metadata__"], rng.randrange(4)
        if way == 0:
            header = damage_json(header)
        elif way > 1:
            text = json.dumps(damage_json(json.loads(metadata["needle_state"])))
            metadata["needle_state"] = '{"list":[' * 5000 if rng.random() < 0.01 else text
        encoded = json.dumps(header).encode()
        data = len(encoded).to_bytes(8, "little") + encoded + good[end:]
        path.write_bytes(damage_bytes(data) if way == 1 else data)
        checkpoints.resume(path, {"--lr": 1}, parts())

    return attempt


def damage_pickles(data, count=1):
    """Change or move one opcode in the first `count` pickles, so that the rest stays valid."""
    file = io.BytesIO(data)
    starts = [at for _ in range(count) for _, _, at in pickletools.genops(file)]
    ops = [data[a:b] for a, b in zip(starts, [*starts[1:], len(data)], strict=True)]
    numbers = [i for i, op in enumerate(ops) if op[:1] == pickle.BININT1]
    if rng.random() < 0.5:
        ops[rng.choice(numbers)] = pickle.dumps(rng.choice(VALUES), 2)[2:-1]
    else:
        ops[rng.randrange(len(ops))] = rng.choice([b"", *ops])
    return b"".join(ops)


def pytorch(path):
    fixtures = Path(__file__).parents[1] / "fixtures"
    older, zipped = ((fixtures / f"pytorch_{x}.pt").read_bytes() for x in ("older", "zip"))
    with zipfile.ZipFile(io.BytesIO(zipped)) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}

    def rezipped(victim, damage):
        with zipfile.ZipFile(file := io.BytesIO(), "w", rng.choice([0, 8])) as archive:
            for name, data in records.items():
                archive.writestr(name, damage(data) if name == victim else data)
        return file.getvalue()

    def flipped(data):
        at = rng.randrange(len(data))
        return data[:at] + rng.randbytes(1) + data[at + 1 :]

    ways = [
        lambda: rng.choice([damage_bytes, flipped])(rng.choice([older, zipped])),
        lambda: damage_pickles(older, 5),
        lambda: rezipped("pytorch_zip/data.pkl", rng.choice([damage_pickles, flipped])),
        lambda: rezipped(rng.choice(list(records)), damage_bytes),
    ]

    def attempt():
        path.write_bytes(rng.choice(ways)())
        for x in trees.leaves(rng.choice([ndl.load, needle.torch.load])(path)):
            if isinstance(x, ndl.Tensor) and x.numel() < 2**20:
                x.tolist()  # which would fault if it reached outside its storage

    return attempt


def csv(path):
    test = path.with_name("test")
    options = csv_regression.parse([str(path), "--predict", str(test), "--out", str(test)])
    rows = [f'{i}.5,{"ab"[i % 2]},{10 + i}/1/2024,"${i},000",1:0{i},{i % 4}' for i in range(1, 9)]
    pieces = [*'",;\t \n\r#%$(-.:/e0', "", "NA", "1e999", "9" * 30, "1,5", "May", "\ufeff", "\x1c"]

    def damage_text(data):
        text = data.decode()
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(pieces) + text[at + rng.choice([0, 0, 1, 5]) :]
        return text.encode()

    def attempt():
        good = "\n".join(["x,kind,day,cost,time,y"] * rng.randrange(2) + rows).encode()
        victim = rng.choice([path, test])
        for file in path, test:
            damage = rng.choice([damage_bytes, damage_text, damage_text])
            file.write_bytes(damage(good) if file == victim else good)
        data = dataset.load(options)
        inputs = features.encode(data.columns, np.arange(len(data.target)), data.target)
        assert np.isfinite(inputs).all() and np.isfinite(data.target).all()

    return attempt


with tempfile.TemporaryDirectory() as folder:
    readers = {"idx": idx, "checkpoint": checkpoint, "pytorch": pytorch, "csv": csv}
    attempt = readers[sys.argv[1]](Path(folder) / "file")
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (256 << 20),) * 2)
    outcomes = collections.Counter()
    deadline = time.monotonic() + float([*sys.argv, "inf"][3])
    while outcomes.total() < int(sys.argv[2]) and time.monotonic() < deadline:
        try:
            attempt()
            outcomes["read"] += 1
        except ValueError as error:
            assert folder in str(error), error
            outcomes["refused"] += 1
    print(outcomes["read"], "read,", outcomes["refused"], "refused")
