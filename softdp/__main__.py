"""`python -m softdp`."""

from softdp._cli import main

raise SystemExit(main())
