"""The `thinc-shims` command."""

import argparse
import sys
from collections.abc import Sequence

from thinc_shims import __version__
from thinc_shims.errors import ShimError

from . import demo, export, info, inspect, train

# Each imports the frameworks that it needs only when it runs.
COMMANDS = {"demo": demo, "export": export, "info": info, "inspect": inspect, "train": train}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="thinc-shims", description="Any framework's model as a Thinc layer."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args, rest = parser.parse_known_args(argv)
    if "overrides" in args:
        args.overrides = rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        return COMMANDS[args.command].run(args)
    except (ShimError, OSError) as error:
        print(f"thinc-shims {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
