"""Writing a corrected view of a checkpoint. The user's files are never changed."""

import json
from pathlib import Path

from gensweep.core.model_files import read_tensor_headers
from gensweep.specs.inputs import NormalizationSpec

COPY_CHUNK_BYTES = 2**24


def save_normalized_model(spec: NormalizationSpec, directory: Path) -> None:
    """Write the view. A file that needs no correction is a symbolic link."""
    for name in {*spec.links, *spec.documents}:
        target = directory / "model" / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if name in spec.documents:
            target.write_text(json.dumps(spec.documents[name], indent=2), encoding="utf-8")
        elif name in spec.unused_tensors:
            _copy_without_tensors(spec.links[name], target, spec.unused_tensors[name])
        else:
            target.symlink_to(spec.links[name])


def _copy_without_tensors(source: Path, target: Path, unused: list[str]) -> None:
    """Streams the bytes, since the safetensors library needs torch for bf16 and a file's RAM."""
    headers = read_tensor_headers(source)
    data_start = source.stat().st_size - max(one.data_offsets[1] for one in headers.values())
    names = sorted(headers.keys() - set(unused), key=lambda name: headers[name].data_offsets)
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        start, end = headers[name].data_offsets
        entries[name] = vars(headers[name]) | {"data_offsets": [offset, offset + end - start]}
        offset += end - start
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)  # aligns the data
    with source.open("rb") as reader, target.open("wb") as writer:
        writer.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            start, end = headers[name].data_offsets
            reader.seek(data_start + start)
            for position in range(start, end, COPY_CHUNK_BYTES):
                writer.write(reader.read(min(COPY_CHUNK_BYTES, end - position)))
