"""Described tables: those whose columns a spec's `data` section sorts into kinds.

`collecting` parses the cells of any format, with no need to know which rows will be trained on.
`learning` then finds the medians, scales, categories and words of those rows: the `Encoding`,
which is stored. `source` applies it to each batch. `survey` writes the description for a new spec.
"""
