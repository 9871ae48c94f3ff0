"""The entry point of a coordinator's process."""

from collectives.bootstrap.process import main

main()
