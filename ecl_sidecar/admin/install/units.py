"""The systemd units of an instance: their names, their files, and the code that they run."""

import os
import re
from pathlib import Path

import ecl_sidecar
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.paths import AGENT_SOCKET, OPERATOR_SOCKET
from ecl_sidecar.text import brief

UNIT_FOLDER = Path("/etc/systemd/system")
CODE_ROOT = Path("/opt/ecl-sidecar")
CURRENT = CODE_ROOT / "current"
PROGRAM = Path("/usr/local/bin/ecl-sidecar")
OUTSIDE_CODE = "outside-code.txt"
"""In a release: the files and folders beyond it that its interpreter loads, one on each line."""

SERVICE, AGENT, OPERATOR = TEMPLATES = (
    "ecl-sidecar@.service",
    "ecl-sidecar@.socket",
    "ecl-sidecar-operator@.socket",
)
_DROP_IN = "instance.conf"
_HEADING = "# Written by `ecl-sidecar install`. Make changes with `systemctl edit`.\n"
_OTHER_UNIT_FOLDERS = ("/etc/systemd/system.control", "/run/systemd/system")
_PLAIN_NAME, _PLAIN_PATH = r"[\w.@-]+", r"[\w.@+/-]{1,89}"  # a socket's address holds 107 bytes


def shipped_templates() -> Path:
    """A wheel has them inside the package, and a checkout beside it."""
    package = Path(ecl_sidecar.__file__).parent
    return package / "systemd" if (package / "systemd").is_dir() else package.parent / "systemd"


def unit_name(instance: Instance, template: str = SERVICE) -> str:
    return template.replace("@", f"@{instance.unit_instance}")


def drop_in(unit: str) -> Path:
    return UNIT_FOLDER / f"{unit}.d" / _DROP_IN


def drop_ins(instance: Instance) -> dict[Path, str]:
    """What the templates cannot know. The service always has one, which marks it as installed."""
    name, home = instance.agent.name, instance.home_options and instance.layout.config
    if not re.fullmatch(_PLAIN_NAME, name, re.ASCII):
        raise Problem(
            f"A systemd unit cannot be named after the account {brief(name)}.",
            "Use an account whose name has only letters, digits and . _ - @",
        )
    if home and not re.fullmatch(_PLAIN_PATH, home, re.ASCII):
        raise Problem(
            f"The systemd units cannot name the folder {brief(home, 200)}.",
            "Leave out --home, or use up to 89 letters, digits and / . _ - + @",
        )
    lines: dict[str, list[str]] = {SERVICE: [], AGENT: [], OPERATOR: []}
    if home:
        lines[SERVICE] += ["[Unit]", f"RequiresMountsFor={home}", "[Service]"]
        lines[SERVICE] += [f"Environment=ECL_SIDECAR_HOME={home}", f"BindPaths={home}"]
        for template, socket in (AGENT, AGENT_SOCKET), (OPERATOR, OPERATOR_SOCKET):
            lines[template] += ["ListenStream=", f"ListenStream={instance.run / socket}"]
        lines[AGENT].append(f"SocketUser={instance.agent.uid}")
    if (gid := instance.operator_gid()) is not None:
        lines[OPERATOR] += [f"SocketGroup={gid}", "SocketMode=0660"]
    return {
        drop_in(unit_name(instance, template)): _HEADING
        + ("" if template == SERVICE else "[Socket]\n")
        + "".join(f"{line}\n" for line in settings)
        for template, settings in lines.items()
        if settings or template == SERVICE
    }


def is_installed(instance: Instance) -> bool:
    return drop_in(unit_name(instance)).exists()


def installed_services() -> list[str]:
    """Those of every instance on this machine."""
    found = UNIT_FOLDER.glob(f"{SERVICE.replace('@', '@*')}.d/{_DROP_IN}")
    return sorted(path.parent.name.removesuffix(".d") for path in found)


def unit_files(instance: Instance) -> list[Path]:
    """The installed templates, with their drop-ins and those folders. Empty if not installed."""
    if not is_installed(instance):
        return []
    names = [*TEMPLATES, *(unit_name(instance, template) for template in TEMPLATES)]
    found: list[Path] = []
    for folder in (UNIT_FOLDER, *map(Path, _OTHER_UNIT_FOLDERS)):
        for name in names:
            found += [folder / name, folder / f"{name}.d", *folder.glob(f"{name}.d/*.conf")]
    return [path for path in found if path.exists()]


def service_code(instance: Instance) -> list[Path]:
    """The files and folders whose code the installed service runs. Empty if not installed."""
    return code_of_release(CURRENT) if is_installed(instance) else []


def code_of_release(release: Path) -> list[Path]:
    listing = release / OUTSIDE_CODE
    outside = os.fsdecode(listing.read_bytes()).splitlines() if listing.exists() else []
    return [release, *map(Path, outside)]
