"""The `ecl-sidecar` command."""

import sys


def main() -> None:
    # An agent waits for `connect` at every start, so its plain forms do without click.
    from ecl_sidecar.relay.arguments import connect_arguments

    if arguments := connect_arguments(sys.argv[1:]):
        from ecl_sidecar.relay.main import connect

        connect(*arguments)
    else:
        from ecl_sidecar.cli.main import main as run

        run()


if __name__ == "__main__":
    main()
