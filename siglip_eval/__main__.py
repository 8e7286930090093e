"""Entry point of `python -m siglip_eval`."""

from siglip_eval.cli.eval import main

main()
