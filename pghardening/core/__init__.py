"""Settings, what a patch declares, how it is installed, and how it speaks."""
