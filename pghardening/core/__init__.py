"""The settings, and the machinery that declares patches, installs them and reports their findings."""
