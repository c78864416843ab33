"""The backends of linear attention and the other recurrences."""
