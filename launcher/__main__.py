"""`python -m launcher` is the same as the `hixl` command."""

from launcher.cli import main

main()
