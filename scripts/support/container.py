"""A throwaway Debian machine with a real systemd as its first process. Needs root, on Debian."""

import contextlib
import functools
import hashlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

CACHE = Path(os.environ.get("ECL_CONTAINER_CACHE", "/var/tmp/ecl-sidecar-container"))
_PACKAGES = (
    "systemd,systemd-sysv,dbus,python3,python3-venv,python3-pip,pipx,sudo,git,ca-certificates"
)
_TOOLS = ("systemd-container", "libsystemd-shared", "debootstrap")
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_BOOT = """
echo $$ > "$1/cgroup.procs"; shift
exec unshare --mount --cgroup --pid --fork --kill-child --mount-proc sh -ec '
  mount -t tmpfs tmpfs /run; mount -t cgroup2 cgroup2 /sys/fs/cgroup; exec "$@"' - "$@"
"""


def _output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@contextlib.contextmanager
def _building(folder):
    unfinished = folder.with_suffix(".unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir()
    yield unfinished
    unfinished.rename(folder)


def prepare(release):
    """The cached tools and root filesystem, which the first run makes in a few minutes."""
    CACHE.mkdir(0o700, exist_ok=True)
    if CACHE.lstat().st_uid != 0:
        raise SystemExit(f"{CACHE} is not root's. Set ECL_CONTAINER_CACHE to another folder.")
    tools = CACHE / "tools"
    image = CACHE / f"{release}-{hashlib.sha256(_PACKAGES.encode()).hexdigest()[:8]}"
    if not tools.exists():
        # Unpacked only: installing them would upgrade this machine's systemd.
        with _building(tools) as folder:
            _output("apt-get", "download", "-o", "APT::Sandbox::User=root", *_TOOLS, cwd=folder)
            for package in folder.glob("*.deb"):
                _output("dpkg", "-x", package, folder)
                package.unlink()
    if not image.exists():
        debootstrap = [tools / "usr/sbin/debootstrap", "--variant=minbase"]
        with _building(image) as folder:
            _output(
                *("unshare", "--mount", *debootstrap, f"--include={_PACKAGES}", release, folder),
                env=os.environ | {"DEBOOTSTRAP_DIR": str(tools / "usr/share/debootstrap")},
            )
            for package in folder.glob("var/cache/apt/archives/*.deb"):
                package.unlink()
            for unit in ("sysctl", "binfmt"):  # these would change the kernel that it shares
                (folder / f"etc/systemd/system/systemd-{unit}.service").symlink_to("/dev/null")
    return tools, image


class Container:
    """Its services have no network. Commands can borrow this machine's, to install packages."""

    def __init__(self, release, binds=()):
        """`release` is a Debian codename. `binds` are read-only: `PATH` or `PATH:PATH-INSIDE`."""
        tools, image = prepare(release)
        self._stack = contextlib.ExitStack()
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=CACHE)))
            self.root = folder / "root"
            _output("cp", "-a", "--reflink=auto", image, self.root)
            for name in ("resolv.conf", "hosts", "ssl/certs/ca-certificates.crt"):
                shutil.copyfile(f"/etc/{name}", self.root / "etc" / name)
            cgroup = stack.enter_context(_cgroup(f"ecl-{folder.name}"))
            libraries = ":".join(map(str, tools.glob("usr/lib/*/systemd")))
            nspawn = [tools / "usr/bin/systemd-nspawn", "--boot", "--directory", self.root]
            nspawn += ["--private-network", "--register=no", "--keep-unit", "--console=passive"]
            nspawn += ["--quiet"]
            nspawn += ["--link-journal=no", "--resolv-conf=off", "--machine=desktop"]
            self._start = functools.partial(
                subprocess.Popen,
                ["sh", "-ec", _BOOT, "-", cgroup, *nspawn, *(f"--bind-ro={b}" for b in binds)],
                env={
                    "PATH": _PATH,
                    "LD_LIBRARY_PATH": libraries,
                    "SYSTEMD_NSPAWN_UNIFIED_HIERARCHY": "1",
                },
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
            )
            self._cgroup = cgroup
            self._keeper = self._start()
            stack.callback(self._power_off)
            self._booted()
            self._stack = stack.pop_all()

    def _booted(self):
        while self._keeper.poll() is None:
            for process in psutil.Process(self._keeper.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if process.name() == "systemd":
                        self.init = process.pid
                        state = self.run("systemctl is-system-running", check=False).stdout
                        if state.strip() in ("running", "degraded"):
                            return
            time.sleep(0.1)
        raise SystemExit("The container did not boot.")

    def _power_off(self):
        self._keeper.send_signal(signal.SIGKILL)  # its PID namespace goes with it
        self._keeper.wait()

    def reboot(self):
        self.run("systemctl poweroff", check=False)
        self._keeper.wait(120)
        _remove_cgroup(self._cgroup)
        self._cgroup.mkdir()
        self._keeper = self._start()
        self._booted()

    def command(self, script, user="root", network=False):
        """Runs a script as a login of that user would."""
        spaces = ["--mount", "--uts", "--ipc", "--pid", "--cgroup", *([] if network else ["--net"])]
        enter = ["nsenter", f"--target={self.init}", *spaces, "env", "-i", f"PATH={_PATH}"]
        return [*enter, "runuser", "--login", user, "--command", f"set -e\n{script}"]

    def run(self, script, user="root", *, network=False, stdin="", check=True):
        command = self.command(script, user, network)
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=600)
        if (check and done.returncode) or "Traceback" in done.stderr:
            raise AssertionError(f"{script}\ngave {done.returncode}:\n{done.stdout}{done.stderr}")
        return done

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()


@contextlib.contextmanager
def _cgroup(name):
    mounts = psutil.disk_partitions(all=True)
    top = Path(next(each.mountpoint for each in mounts if each.fstype == "cgroup2"), name)
    top.mkdir()
    try:
        yield top
    finally:
        _remove_cgroup(top)


def _remove_cgroup(top):
    while "populated 1" in (top / "cgroup.events").read_text():
        time.sleep(0.05)
    for folder, _, _ in os.walk(top, topdown=False):
        os.rmdir(folder)
