"""The package version, which the build reads from here."""

VERSION = "0.2.0"
