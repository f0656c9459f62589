"""Runs the `pdray` command as `python -m pdray`."""

from pdray.cli import main

raise SystemExit(main())
