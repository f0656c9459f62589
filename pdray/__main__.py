"""Runs the `pdray` command as `python -m pdray`."""

from pdray.cli.main import main

raise SystemExit(main())
