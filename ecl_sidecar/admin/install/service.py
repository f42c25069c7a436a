"""`install` and `uninstall`: the code, the units and the command that all instances share."""

import contextlib
import functools
import os
import shutil
from pathlib import Path

import psutil

from ecl_sidecar.admin.access import first_changeable
from ecl_sidecar.admin.accounts import run_admin_tool
from ecl_sidecar.admin.install import units
from ecl_sidecar.admin.install.code_copy import RELEASE_PREFIX, copy_installation
from ecl_sidecar.admin.install.units import CODE_ROOT, CURRENT, PROGRAM, TEMPLATES, UNIT_FOLDER
from ecl_sidecar.errors import Problem
from ecl_sidecar.files import file_lock, flush_folder, lock_folder, make_folder, replace_file
from ecl_sidecar.instance import Instance
from ecl_sidecar.paths import CONFIG_ROOT, RUN_ROOT, STATE_ROOT
from ecl_sidecar.spawner.main import evidence_mutex

_DISPLACED = PROGRAM.with_name(f".{PROGRAM.name}.displaced")
_CURRENT_PROGRAM = CURRENT / "bin" / PROGRAM.name
_systemctl = functools.partial(run_admin_tool, "systemctl")


def require_systemd(fix: str) -> None:
    if not os.path.isdir("/run/systemd/system"):
        raise Problem("This machine was not started by systemd.", fix)


def install(instance: Instance) -> bool:
    """Leaves the gateway running the code that runs now. Returns whether that code is new."""
    if instance.same_account:
        raise Problem(
            f"The gateway in {instance.config} is a trial, which `connect` starts when needed.",
            "For a service with accounts of its own, leave out --home.",
        )
    drop_ins = units.drop_ins(instance)
    _require_no_other_gateway(instance)
    with _install_lock():
        _require_agent_cannot_change(instance, [CODE_ROOT, PROGRAM, UNIT_FOLDER])
        before = CURRENT.resolve() if CURRENT.exists() else None
        release = copy_installation(CODE_ROOT)
        _require_agent_cannot_change(instance, units.code_of_release(release))
        for folder in (CONFIG_ROOT, STATE_ROOT, RUN_ROOT):  # the service mounts over them
            make_folder(Path(folder), 0o755)
        was_installed = units.is_installed(instance)
        if _write_drop_ins(instance, drop_ins) and was_installed:
            _systemctl("stop", *_unit_names(instance))
        try:
            _switch_to(release)
            _systemctl("enable", *_unit_names(instance))
            _start(instance)
        except Problem as problem:
            if not was_installed:
                _remove_units(instance)
            if before in (None, release):
                raise
            _switch_to(before)
            if was_installed:
                _start(instance)
            raise Problem(problem.cause, f"The earlier code is back. {problem.fix}") from None
        _link_program()
        if behind := [each for each in units.installed_services() if not _runs_current(each)]:
            _systemctl("try-restart", *behind)
        _remove_unused_releases()
    return release != before


def uninstall(instance: Instance) -> bool:
    """Keeps the instance's folders and accounts. Returns whether the shared parts went too."""
    with _install_lock():
        _remove_units(instance)
        if units.installed_services():
            return False
        for template in TEMPLATES:
            (UNIT_FOLDER / template).unlink(missing_ok=True)
        _systemctl("daemon-reload")
        if _is_our_program():
            PROGRAM.unlink()
            with contextlib.suppress(FileNotFoundError):
                _DISPLACED.rename(PROGRAM)
        if CODE_ROOT.exists():
            shutil.rmtree(CODE_ROOT)
    return True


def _install_lock() -> contextlib.AbstractContextManager[None]:
    make_folder(Path(RUN_ROOT), 0o755)
    return file_lock(Path(RUN_ROOT, ".install.lock"))


def _require_no_other_gateway(instance: Instance) -> None:
    if not units.is_installed(instance):
        with evidence_mutex(instance):
            try:
                os.close(lock_folder(instance.evidence))
            except Problem as problem:
                raise Problem(problem.cause, "Stop that `serve`, then install again.") from None


def _require_agent_cannot_change(instance: Instance, paths: list[Path]) -> None:
    """MG1-001. The command is about to be replaced, so only its folder matters."""
    ways = (PROGRAM.with_name(".new") if path == PROGRAM else path for path in paths)
    if changeable := first_changeable(instance.agent, map(str, ways)):
        raise Problem(
            f"{instance.agent.name} can change {changeable}, and so what the gateway would run.",
            "Let only root change it, then install again.",
        )


def _unit_names(instance: Instance) -> list[str]:
    return [units.unit_name(instance, template) for template in TEMPLATES]


def _write_drop_ins(instance: Instance, wanted: dict[Path, str]) -> bool:
    """Returns whether anything changed. Drop-ins of the operator's own are left alone."""
    changed = False
    for path in map(units.drop_in, _unit_names(instance)):
        if wanted.get(path) == (path.read_text() if path.exists() else None):
            continue
        changed = True
        if path in wanted:
            make_folder(path.parent, 0o755)
            replace_file(path, wanted[path].encode(), 0o644)
        else:
            path.unlink()
            with contextlib.suppress(OSError):
                path.parent.rmdir()
    return changed


def _remove_units(instance: Instance) -> None:
    if all((UNIT_FOLDER / template).exists() for template in TEMPLATES):
        _systemctl("disable", "--now", *_unit_names(instance))
        _reset_failed(instance)
    _write_drop_ins(instance, {})
    _systemctl("daemon-reload")


def _switch_to(release: Path) -> None:
    for template in release.glob("lib/*/site-packages/ecl_sidecar/systemd/*"):
        replace_file(UNIT_FOLDER / template.name, template.read_bytes(), 0o644)
    _replace_link(CURRENT, release)
    _systemctl("daemon-reload")


def _start(instance: Instance) -> None:
    """Returns when the gateway takes calls. Its sockets stay open through a restart."""
    service = units.unit_name(instance)
    _reset_failed(instance)
    try:
        _systemctl("start" if _runs_current(service) else "restart", service)
    except Problem:
        fix = f"Read why with `sudo journalctl -eu {service}`."
        raise Problem(f"The gateway for {instance.agent.name} did not start.", fix) from None


def _reset_failed(instance: Instance) -> None:
    with contextlib.suppress(Problem):  # it refuses a unit that was never loaded
        _systemctl("reset-failed", *_unit_names(instance))


def _runs_current(service: str) -> bool:
    pid = int(_systemctl("show", "--value", "--property=MainPID", service))
    try:
        return _release_of(psutil.Process(pid).cmdline()) == CURRENT.resolve()
    except psutil.Error:
        return False


def _release_of(command: list[str] | None) -> Path | None:
    """A release's command names its own interpreter, wherever `current` leads by now."""
    return Path(command[0]).parent.parent if command else None


def _is_our_program() -> bool:
    return PROGRAM.is_symlink() and PROGRAM.readlink() == _CURRENT_PROGRAM


def _link_program() -> None:
    if not _is_our_program():
        make_folder(PROGRAM.parent, 0o755)
        with contextlib.suppress(FileNotFoundError):
            PROGRAM.rename(_DISPLACED)
        _replace_link(PROGRAM, _CURRENT_PROGRAM)


def _replace_link(link: Path, target: Path) -> None:
    new = link.with_name(f".{link.name}.new")
    new.unlink(missing_ok=True)
    new.symlink_to(target)
    new.replace(link)
    flush_folder(link.parent)


def _remove_unused_releases() -> None:
    """One that a command or a relay still runs from stays until the next `install`."""
    used = {_release_of(process.info["cmdline"]) for process in psutil.process_iter(["cmdline"])}
    for release in set(CODE_ROOT.glob(f"{RELEASE_PREFIX}*")) - used - {CURRENT.resolve()}:
        shutil.rmtree(release)
