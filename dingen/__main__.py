"""`python -m dingen` is the `dingen` command."""

from dingen.cli.main import main

main(prog_name="dingen")
