"""A small plugin for each seam. Copy the one that is nearest to yours."""
