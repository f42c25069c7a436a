"""A locked copy of a container image. skopeo and umoci fetch and unpack it without root."""

import re
import shutil
from pathlib import Path

import msgspec

from ecl_sidecar.admin.packages import registries
from ecl_sidecar.admin.packages.build_sandbox import BuildSandbox
from ecl_sidecar.admin.packages.installer import inside, locked_copy
from ecl_sidecar.claim.launch import Image, Launch, Package, split_share
from ecl_sidecar.claim.model import Server
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Account, Instance
from ecl_sidecar.spawner.sandbox import is_within
from ecl_sidecar.spawner.supervisor import PATH
from ecl_sidecar.text import brief

_REFERENCE = re.compile(
    r"(?P<name>([a-z0-9.-]+(:\d+)?/)?[a-z0-9][a-z0-9._/-]*)(:\w[\w.-]*)?(?P<digest>@sha256:\w{64})?",
    re.ASCII,
)
_PULL = """set -e
skopeo inspect "--tls-verify=$3" --no-tags --format '{{.Digest}}' "docker://$1" > digest
skopeo copy --quiet "--src-tls-verify=$3" "docker://$2@$(cat digest)" oci:layers:image
skopeo inspect --config oci:layers:image > config.json"""
_UNPACK = "umoci raw unpack --rootless --image layers:image root && rm -r layers"
_MAX_CONFIG_BYTES = 4 << 20


class _Process(msgspec.Struct, rename="pascal"):
    entrypoint: list[str] | None = None
    cmd: list[str] | None = None
    env: list[str] | None = None
    working_dir: str | None = None


class _Config(msgspec.Struct):
    config: _Process = msgspec.field(default_factory=_Process)


def check_image(instance: Instance, server: Server) -> re.Match[str]:
    """What can be known before anything is downloaded. Returns the parts of the reference."""
    if not (reference := _REFERENCE.fullmatch(server.image or "")):
        raise Problem("That does not name an image.", "Write HOST/NAME:TAG or NAME@sha256:DIGEST.")
    if instance.same_account:
        raise Problem("An image needs a sandbox, which a trial lacks.", "Use `init --agent USER`.")
    if not all(shutil.which(each, path=PATH) for each in ("skopeo", "umoci")):
        raise Problem("An image needs skopeo and umoci.", "Install both packages.")
    shares = [split_share(each)[0] for each in server.share]
    for target, source in (server.volumes or {}).items():
        if not is_within(source, shares):
            raise Problem(f"The volume {brief(source)} is not shared.", "Add it to `share`.")
        if {"", ".", ".."} & {*target.split("/")[1:]}:
            raise Problem(f"A volume cannot be at {brief(target)}.", "Write a path such as /data.")
    return reference


def run_from_image(
    instance: Instance, launch: Launch, server: Server, account: Account, kept: Package | None
) -> Launch:
    reference = check_image(instance, server)

    def fill(build: BuildSandbox) -> None:
        name, digest = reference["name"], reference["digest"]
        is_local = re.match(r"(localhost|127\.0\.0\.1)(:\d+)?/", name)
        words = [name + digest if digest else reference[0], name, "false" if is_local else "true"]
        fix = "Check its name and tag. For a private one, run `docker login` as root."
        pull = ["/bin/sh", "-c", _PULL, "pull", *words]
        build.run(f"Pulling {reference[0]}", fix, pull, registries.for_images())
        build.run("Unpacking it", "", ["/bin/sh", "-c", _UNPACK], registries.Settings({}, {}))

    def finish(folder: Path) -> str:
        return brief(_read(folder, "digest").decode().strip(), 100)

    try:
        source = f"image:{reference[0]}"
        package = locked_copy(instance, launch.name, account, source, kept, fill, finish)
        process = msgspec.json.decode(
            _read(Path(package.folder), "config.json"), type=_Config
        ).config
    except ValueError:
        raise Problem(f"The settings of {reference[0]} cannot be read.") from None
    start, args = process.entrypoint or [], process.cmd or []
    if server.program:
        start, args = [server.program], []
    if not (command := (*start, *(server.args or args))):
        raise Problem(f"{reference[0]} has no command.", "Give one after --.")
    env = dict(each.partition("=")[::2] for each in process.env or ())
    env = {name: value for name, value in env.items() if name not in ("HOME", *launch.secrets)}
    return msgspec.structs.replace(
        launch,
        command=command,
        env={"PATH": f"{PATH}:/usr/sbin:/sbin"} | env | launch.env,
        code=(package.folder,),
        package=package,
        image=Image(f"{package.folder}/root", server.volumes or {}),
        cwd=launch.cwd or (msgspec.UNSET if launch.projects else process.working_dir or "/"),
    )


def _read(folder: Path, name: str) -> bytes:
    with inside(folder, folder / name).open("rb") as file:
        return file.read(_MAX_CONFIG_BYTES)
