"""Seeded damage to a file: to its bytes, or to its content under a structure that stays valid."""

import copy
import io
import json
import tarfile

import pyarrow
import pyarrow.parquet
import yaml

ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 1.5, 1e308, 1e-320, 2**31, 10**30, 10**400, -(10**30)),
    *(float("nan"), float("inf"), "", " ", "x", "0", "²", "9" * 5000, "\0", "\ud83d", "a\nb"),
    *("{c}", "*", "~x", "a@b/", [], [[]], [None], [1], ["x"], [{}], {}, {"x": 1}, {"x": None}),
]
ODD_BYTES = [
    *(bytes([each]) for each in b"\0\xff\n\r\t ,;|\"'#:-[]{}\\&*!%"),
    *(b"\xef\xbb\xbf", b"\xff\xff\xff\x7f", b"\0\0\0\0", b"9" * 30, b"\\ud800", b"1e999"),
]


def damaged(name, data, rng):
    """The new bytes, and what was done."""
    read, write = _STRUCTURES.get(name.rpartition(".")[2], (None, None))
    if read and rng.random() < 0.75:
        content, change = _changed(read(data), rng)
        try:
            return write(content), change
        except (ValueError, TypeError, OverflowError, AttributeError, pyarrow.ArrowException):
            pass  # The format cannot hold that.
    # Headers lie at the start, and most of what a parser believes is in them.
    start = rng.randrange(min(len(data), rng.choice([200, len(data)])))
    end = start + rng.choice([0, 1, 1, 1, 4, 20, len(data)])
    new = rng.choice([b"", rng.randbytes(1), rng.choice(ODD_BYTES), data[start:end] * 2])
    if rng.random() < 0.5:
        end = start + len(new) if new else end
    return data[:start] + new + data[end:], f"bytes {start} to {end} became {new[:40]!r}"


def _places(content, path=()):
    yield path
    if isinstance(content, dict | list):
        keys = content if isinstance(content, dict) else range(len(content))[:3]
        for key in list(keys)[:30]:
            yield from _places(content[key], (*path, key))


def _changed(content, chance):
    places = list(_places(content))[1:]
    # Each depth gets a like share, or the many leaves would take all.
    depth = chance.choice(sorted({len(each) for each in places}))
    *parents, key = path = chance.choice([each for each in places if len(each) == depth])
    owner = content
    for parent in parents:
        owner = owner[parent]
    odd = copy.deepcopy(chance.choice(ODD_VALUES))
    match chance.choice(["remove", "rename", "wrap", *["replace"] * 5]):
        case "remove":
            del owner[key]
            return content, f"{path} removed"
        case "rename" if isinstance(owner, dict):
            owner[str(odd)] = owner.pop(key)
            return content, f"{path} renamed {odd!a:.40}"
        case "wrap":
            odd = [owner[key]]
    owner[key] = odd
    return content, f"{path} became {odd!a:.40}"


def _read_parquet(data):
    table = pyarrow.parquet.read_table(pyarrow.BufferReader(data))
    features = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    return {"row": table.to_pylist()[0], "features": features}


def _write_parquet(content):
    stored, metadata = io.BytesIO(), {"huggingface": json.dumps(content.get("features"))}
    table = pyarrow.Table.from_pylist([content.get("row")], metadata=metadata)
    pyarrow.parquet.write_table(table, stored)
    return stored.getvalue()


def _read_tar(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        members = {each.name: archive.extractfile(each).read() for each in archive}
    return {name: json.loads(each) if ".json" in name else each for name, each in members.items()}


def _write_tar(members):
    stored = io.BytesIO()
    with tarfile.open(fileobj=stored, mode="w") as archive:
        for name, content in members.items():
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return stored.getvalue()


def _read_safetensors(data):
    end = 8 + int.from_bytes(data[:8], "little")
    return {"header": json.loads(data[8:end]), "values": data[end:]}


def _write_safetensors(content):
    header = json.dumps(content.get("header")).encode()
    return len(header).to_bytes(8, "little") + header + content.get("values", b"")


_STRUCTURES = {
    "json": (json.loads, lambda content: json.dumps(content).encode()),
    "jsonl": (
        lambda data: list(map(json.loads, data.splitlines())),
        lambda rows: "".join(json.dumps(row) + "\n" for row in rows).encode(),
    ),
    "yaml": (yaml.safe_load, lambda content: yaml.safe_dump(content).encode()),
    "parquet": (_read_parquet, _write_parquet),
    "tar": (_read_tar, _write_tar),
    "safetensors": (_read_safetensors, _write_safetensors),
}
