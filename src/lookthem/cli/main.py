"""Runs a command, and converts its errors to a message and an exit status."""

import atexit
import io
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence

import tyro

from lookthem.utils.allocator import freeze_objects
from lookthem.utils.errors import LookThemError, is_out_of_memory
from lookthem.utils.files import get_installed_version
from lookthem.utils.subprocesses import protect_child_processes

# A command is a function whose signature and docstring give its flags. It imports torch inside
# its body, so that `--help` is fast.
COMMANDS = {
    "train": "lookthem.cli.train:main",
    "eval": "lookthem.cli.evaluate:main",
    "predict": "lookthem.cli.predict:main",
    "explain": "lookthem.cli.explain:main",
    "export": "lookthem.cli.export:main",
    "publish": "lookthem.cli.publish:main",
}
_DESCRIPTION = """Small image classifiers built on ratio-based attention.

`lookthem COMMAND --help` lists a command's options, and `lookthem --version` prints the version."""

# A shell reports death by signal n as 128 + n.
_SIGINT_STATUS, _SIGPIPE_STATUS = 130, 141


@protect_child_processes()
def main(argv: Sequence[str] | None = None) -> int:
    atexit.register(freeze_objects)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows, redirected output is in a code page that lacks most scripts.
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("lookthem")
    handler, level = logging.StreamHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        _run_command(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes stdout once more at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGPIPE_STATUS
    except KeyboardInterrupt as error:
        _print_error("interrupted", error)
        return _SIGINT_STATUS
    except (LookThemError, OSError) as error:
        _print_error(f"error: {error}", error)
        return 1
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        _print_error(f"error: the command ran out of memory. {error}", error)
        return 1
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    return 0


def _run_command(argv: list[str]) -> None:
    name, *arguments = argv or ["--help"]
    if name == "--version":
        print(f"lookthem {get_installed_version()}")
    elif name in COMMANDS:
        command = pkgutil.resolve_name(COMMANDS[name])
        tyro.cli(command, args=arguments, prog=f"lookthem {name}", config=[tyro.conf.DisallowNone])
    else:  # Exits with the list of commands.
        commands = {name: pkgutil.resolve_name(path) for name, path in COMMANDS.items()}
        tyro.extras.subcommand_cli_from_dict(
            commands, args=[name], prog="lookthem", description=_DESCRIPTION
        )


def _print_error(message: str, error: BaseException) -> None:
    print(f"lookthem: {message}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
