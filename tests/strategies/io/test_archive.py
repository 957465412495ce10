"""The sealed archive: torch opens it, and no damage goes unnoticed."""

import io
import time
import zipfile
import zlib

import pytest
import torch

from fitlib_strategies import DamagedCheckpointError
from fitlib_strategies.io import archive


@pytest.fixture
def sealed():
    file = io.BytesIO()
    archive.write({"weight": torch.arange(3.0), "byte": torch.ones(1, dtype=torch.uint8)}, file)
    return file.getvalue()


def read(data):
    return archive.read(io.BytesIO(data), "a.ckpt", weights_only=True)


def test_torch_and_zipfile_read_it_and_the_seal_is_as_documented(sealed):
    assert torch.load(io.BytesIO(sealed), weights_only=True)["weight"].tolist() == [0, 1, 2]
    with zipfile.ZipFile(io.BytesIO(sealed)) as zipped:
        assert zipped.testzip() is None
        name, stamp, checksum = zipped.comment.decode().split()
    assert (name, checksum) == ("fitlib", f"crc32={zlib.crc32(sealed[:-8]):08x}")
    assert 0 < int(stamp.removeprefix("time=")) <= time.time_ns()


def test_every_single_flipped_bit_is_found(sealed):
    for bit in range(8 * len(sealed)):
        data = bytearray(sealed)
        data[bit // 8] ^= 1 << bit % 8
        with pytest.raises(DamagedCheckpointError, match="a.ckpt: it is damaged"):
            read(data)


def test_every_truncation_is_found(sealed):
    for length in range(len(sealed)):
        with pytest.raises(DamagedCheckpointError, match="truncated" if length else "empty"):
            read(sealed[:length])


def test_a_plain_torch_file_loads_and_its_tensors_are_checked():
    file = io.BytesIO()
    torch.save(torch.full((64,), 7, dtype=torch.uint8), file)
    assert read(file.getvalue()).sum() == 7 * 64
    with pytest.raises(DamagedCheckpointError, match="checksum of .*data/0"):
        read(file.getvalue().replace(b"\x07" * 64, b"\x07" * 63 + b"\x06"))


def test_another_zip_file_is_no_checkpoint():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as zipped:
        zipped.writestr("notes.txt", "hello")
    with pytest.raises(DamagedCheckpointError, match="not a checkpoint"):
        read(file.getvalue())


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("room", [0, 1000, 4200])
def test_the_real_cause_of_a_failed_write_is_raised(error, room):
    class Failing(io.BytesIO):
        def write(self, data):
            if self.tell() + len(data) > room:
                raise error
            return super().write(data)

    with pytest.raises(type(error)):
        archive.write(torch.ones(1000), Failing())
