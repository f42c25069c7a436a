import errno
import fcntl
import os
import struct
import subprocess

import anyio
import pytest

from ecl_sidecar.evidence.flushing import ConcurrentDisk

EXT4_IOC_SHUTDOWN, WITHOUT_FLUSHING = 0x8004587D, struct.pack("I", 2)


@pytest.fixture
def ext4(root, tmp_path):
    image, folder = tmp_path / "image", tmp_path / "mount"
    folder.mkdir()
    subprocess.run(["mkfs.ext4", "-q", image, "16M"], check=True, capture_output=True)
    subprocess.run(["mount", "-o", "loop", image, folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("together", [False, True])
def test_a_flush_that_the_device_fails_is_an_error(ext4, together):
    async def flush(disk, descriptors):
        disk.flush_all(descriptors) if together else await disk.flush_soon(descriptors[0])

    async def main():
        disk = ConcurrentDisk()
        with open(ext4 / "a", "wb", 0) as one, open(ext4 / "b", "wb", 0) as other:
            descriptors = [one.fileno(), other.fileno()]
            await flush(disk, descriptors)
            os.write(descriptors[0], b"lost")
            fcntl.ioctl(one, EXT4_IOC_SHUTDOWN, WITHOUT_FLUSHING)
            with pytest.raises(OSError) as raised:
                await flush(disk, descriptors)
        assert raised.value.errno == errno.EIO

    anyio.run(main)
