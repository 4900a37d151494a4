"""A table in time order, as windows of `context` rows and the `horizon` rows that follow."""
