"""This module lets `python -m softdp` run the command."""

from softdp._cli import main

raise SystemExit(main())
