"""The `ecl-sidecar` command."""

import os
import sys

from ecl_sidecar.paths import Layout


def _serve_arguments(words: list[str]) -> tuple[Layout, float | None] | None:
    """The one form that root runs. The full parser turns every other form into it."""
    match words:
        case ["--home" | "--for" as option, value, "serve", *rest] if value:
            home = value if option == "--home" else os.environ.get("ECL_SIDECAR_HOME")
            layout = Layout.under(home) if home else Layout.of_system(value)
            match rest:
                case []:
                    return layout, None
                case ["--idle-exit", seconds] if seconds.replace(".", "", 1).isdecimal():
                    return (layout, float(seconds)) if float(seconds) >= 0.1 else None
    return None


def main() -> None:
    # `connect` must start quickly, and `serve` keeps root, so both do without click.
    from ecl_sidecar.relay.arguments import connect_arguments

    if arguments := connect_arguments(sys.argv[1:]):
        from ecl_sidecar.relay.main import connect

        connect(*arguments)
    elif serving := _serve_arguments(sys.argv[1:]):
        from ecl_sidecar.spawner.main import main as serve

        sys.exit(serve(*serving))
    else:
        from ecl_sidecar.cli.main import main as run

        run()


if __name__ == "__main__":
    main()
