"""Safetensors files written from the format's description, with no checks."""

import json
import struct

import numpy as np


def write_raw(path, header, data=b""):
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def read_raw(path):
    content = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", content)[0]
    return json.loads(content[8:end]), content[end:]


def write_model(folder, tensors, settings=None, name="model.safetensors"):
    """Each tensor is a dtype and an array of its items, and for F4 the shape of its codes."""
    header, data = {}, b""
    for key, (dtype, array, *shape) in tensors.items():
        content = np.asarray(array).tobytes()
        header[key] = {
            "dtype": dtype,
            "shape": shape[0] if shape else np.shape(array),
            "data_offsets": [len(data), len(data) + len(content)],
        }
        data += content
    if settings is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return write_raw(folder / name, header, data)


def edit_config(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
