"""A folder's open files: their maps, blocks and locks."""
