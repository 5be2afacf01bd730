"""Protobuf and TFRecord as other software writes and reads them."""

import struct
import subprocess
import sys

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

import streamshard as ss


def compiled(folder, source):
    """The path of a descriptor set, and a function from a message's name to the library's class."""
    (folder / "schema.proto").write_text(source)
    path, pool = folder / "schema.desc", descriptor_pool.DescriptorPool()
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_imports", f"-o{path}", "schema.proto"]
    subprocess.run(command, cwd=folder, check=True)
    for file in descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes()).file:
        pool.Add(file)
    return path, lambda name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def delimited(messages):
    return b"".join(varint(len(message)) + message for message in messages)


def as_dict(message):
    """What the protobuf library reads, in the form that the manual promises."""

    def one(value):
        return as_dict(value) if hasattr(value, "DESCRIPTOR") else value

    result = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            result[field.name] = sorted((key, one(value[key])) for key in value)
        elif field.has_presence:
            result[field.name] = one(value) if message.HasField(field.name) else None
        else:
            result[field.name] = value if isinstance(value, str | bytes | int | float) else list(map(one, value))
    return plain(result)


def plain(value):
    """Comparable with ==: no numpy, no NaN, and maps in the order of their keys."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = sorted(value, key=lambda pair: pair[0]) if value and isinstance(value[0], tuple) else value
        return [plain(item) for item in items]
    return "nan" if value != value else value


def converted(inputs, url, **options):
    ss.convert(inputs, url, **{"workers": 0, "overwrite": True, **options})
    return [plain(sample) for sample in ss.open(url)]


def mutated(data, random):
    data = bytearray(data)
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(data) + 1)
        data[at : at + random.choice([0, 1, 1, 1, 4])] = random.choice([random.randbytes(1)] * 4 + [b"", b"\xff" * 9])
    return bytes(data)


def _crc_of_byte(value):
    for _ in range(8):
        value = value >> 1 ^ 0x82F63B78 * (value & 1)
    return value


_CRCS = [_crc_of_byte(value) for value in range(256)]


def checksum(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRCS[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def framed(records):
    pieces = (piece for record in records for piece in (struct.pack("<Q", len(record)), record))
    return b"".join(piece + checksum(piece) for piece in pieces)
