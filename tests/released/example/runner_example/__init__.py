"""A small plugin for each of the five hooks. Copy the one that is nearest to yours."""
