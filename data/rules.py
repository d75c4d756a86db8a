"""The version of the rules by which text is read, split and scored. A stored run keeps the one it was made with.

1: every file is read, CSV as plain text; zstd and JSON arrays are not text; the split ignores names and duplicates.
2: what docs/data.md describes.
"""

RULES = 2
