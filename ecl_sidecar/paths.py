"""Where an instance keeps its files. `connect` uses this, so it imports next to nothing."""

import os
import pwd

CONFIG_ROOT = "/etc/ecl-sidecar"
STATE_ROOT = "/var/lib/ecl-sidecar"
RUN_ROOT = "/run/ecl-sidecar"
IDENTITY_FILE = "instance.json"
LOCK_FILE = "claim.lock"
CHECKPOINT_FOLDER = "checkpoint"
"""Beside the evidence folder."""
AGENT_SOCKET = "agent.sock"
OPERATOR_SOCKET = "operator.sock"


class Layout:
    """The three folders of one instance, and the command-line options that select it."""

    def __init__(self, config: str, state: str, run: str, options: list[str]) -> None:
        self.config, self.state, self.run, self.options = config, state, run, options

    @classmethod
    def under(cls, home: str) -> "Layout":
        home = os.path.realpath(home)
        return cls(home, home, os.path.join(home, "run"), ["--home", home])

    @classmethod
    def of_system(cls, agent: str) -> "Layout":
        config, state, run = (f"{root}/{agent}" for root in (CONFIG_ROOT, STATE_ROOT, RUN_ROOT))
        return cls(config, state, run, ["--for", agent])

    @classmethod
    def of_trial(cls) -> "Layout":
        """Where `init --same-account` goes without `--home`."""
        return cls.under(os.path.expanduser("~/.local/state/ecl-sidecar"))

    def exists(self) -> bool:
        return os.path.exists(os.path.join(self.config, IDENTITY_FILE))


def current_user() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())


def invoking_user() -> str:
    """Who is running a command, looking through `sudo`."""
    return (os.geteuid() == 0 and os.environ.get("SUDO_USER")) or current_user()


def locate(home: str | None, agent: str) -> Layout:
    """`home` if given, else the agent's system instance, else this account's trial instance."""
    if home:
        return Layout.under(home)
    system, trial = Layout.of_system(agent), Layout.of_trial()
    return trial if trial.exists() and not system.exists() else system


class SocketAddress:
    """A short address for a Unix socket, whose full path may exceed the limit of 107 bytes."""

    def __init__(self, folder: str, name: str) -> None:
        self._folder = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        self._name = name

    def __enter__(self) -> str:
        return f"/proc/self/fd/{self._folder}/{self._name}"

    def __exit__(self, *_: object) -> None:
        os.close(self._folder)
