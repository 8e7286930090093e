"""Entry point of `python -m siglip_train`."""

from siglip_train.cli.app import main

main()
