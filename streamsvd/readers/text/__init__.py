"""Text files: finding them, cutting them into lines, and judging their layout."""
