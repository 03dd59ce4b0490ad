"""The command line: parse, call a verb, show its result or its error."""

from augwise.cli.app import app


def main() -> None:
    app(prog_name="augwise")
