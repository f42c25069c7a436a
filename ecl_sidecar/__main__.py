"""The `ecl-sidecar` command. `connect` starts fast, and `serve` keeps root, without click."""

import os
import sys

from ecl_sidecar.paths import Layout


def main() -> None:
    match sys.argv[1:]:  # click turns every other spelling of `serve` into one of these
        case ["--home" | "--for" as option, value, "serve"] if value:
            _serve(option, value, None)
        case ["--home" | "--for" as option, value, "serve", "--idle-exit", idle] if (
            value and idle.replace(".", "", 1).isdecimal() and float(idle) >= 0.1
        ):
            _serve(option, value, float(idle))
    from ecl_sidecar.relay.arguments import connect_arguments

    if arguments := connect_arguments(sys.argv[1:]):
        from ecl_sidecar.relay.main import connect

        connect(*arguments)
    else:
        from ecl_sidecar.cli.main import main as run

        run()


def _serve(option: str, value: str, idle_seconds: float | None) -> None:
    from ecl_sidecar.errors import Problem
    from ecl_sidecar.instance import Instance
    from ecl_sidecar.spawner.main import serve

    home = value if option == "--home" else os.environ.get("ECL_SIDECAR_HOME")
    layout = Layout.under(home) if home else Layout.of_system(value)
    try:
        sys.exit(serve(Instance.open(layout), idle_seconds))
    except (Problem, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
