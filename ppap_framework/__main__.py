"""The entry point of `python -m ppap_framework`, which torchrun uses to start the command."""

from .cli import main

raise SystemExit(main())
