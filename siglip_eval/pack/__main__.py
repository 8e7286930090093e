"""Entry point of `python -m siglip_eval.pack`; resolves the CLI by name, like a console script."""

from pkgutil import resolve_name

resolve_name("siglip_eval.cli.pack:main")()
