"""The patches. Each has its own file, named after the toggle that turns it on or off."""
