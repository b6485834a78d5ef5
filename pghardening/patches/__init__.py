"""One file a patch, named as its toggle."""
