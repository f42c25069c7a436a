import asyncio
import errno
import fcntl
import os
import struct
import subprocess

import anyio
import pytest

from ecl_sidecar.evidence import aio
from ecl_sidecar.evidence.aio import ConcurrentDisk
from ecl_sidecar.evidence.journal import Journal

EXT4_IOC_SHUTDOWN, WITHOUT_FLUSHING = 0x8004587D, struct.pack("I", 2)


@pytest.fixture
def ext4(root, tmp_path):
    image, folder = tmp_path / "image", tmp_path / "mount"
    folder.mkdir()
    subprocess.run(["mkfs.ext4", "-q", image, "16M"], check=True, capture_output=True)
    subprocess.run(["mount", "-o", "loop", image, folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(params=["asynchronous", "threads"])
def new_disk(request, monkeypatch):
    if request.param == "threads":  # the kernel refuses so large a context
        monkeypatch.setattr(aio, "_MOST_AT_ONCE", 10**9)

    def new():
        disk = ConcurrentDisk()
        assert request.param != "threads" or disk._on_loop is disk._in_thread is None
        return disk

    return new


@pytest.mark.parametrize("together", [False, True])
def test_a_flush_that_the_device_fails_is_an_error(ext4, new_disk, together):
    async def flush(disk, descriptors):
        disk.flush_all(descriptors) if together else await disk.flush_soon(descriptors[0])

    async def main():
        disk = new_disk()
        with open(ext4 / "a", "wb", 0) as one, open(ext4 / "b", "wb", 0) as other:
            descriptors = [one.fileno(), other.fileno()]
            await flush(disk, descriptors)
            os.write(descriptors[0], b"lost")
            fcntl.ioctl(one, EXT4_IOC_SHUTDOWN, WITHOUT_FLUSHING)
            with pytest.raises(OSError) as raised:
                await flush(disk, descriptors)
        assert raised.value.errno == errno.EIO

    anyio.run(main)


def test_a_line_whose_flush_was_cancelled_does_not_count_as_durable(tmp_path, new_disk):
    async def main():
        journal = Journal(new_disk(), str(tmp_path), "exchange")
        journal.lines.append(b"prepared\n")
        await journal.flush_soon()
        journal.lines.append(b"released\n")
        flush = asyncio.create_task(journal.flush_soon())
        await asyncio.sleep(0)
        flush.cancel()
        with pytest.raises(asyncio.CancelledError):
            await flush
        assert journal.size == len(b"prepared\n")
        journal.retract()
        journal.lines.append(b"end\n")
        await journal.flush_soon()

    anyio.run(main)
    assert (tmp_path / "exchange.journal").read_bytes() == b"prepared\nend\n"
