"""`python -m fedrun` is the same as the command `fedrun`."""

from fedrun.cli import main

raise SystemExit(main())
