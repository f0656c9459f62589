"""pdray's version, which a checkout that is only on the path has too."""

VERSION = "0.1.0"
