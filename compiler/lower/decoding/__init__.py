"""Derives the entry that takes a few more tokens of a text, and scores only the next one.

It asks for the output's last position, and each primitive's rule says which positions of its
operands that takes. What a rule needs of earlier positions becomes a cache. If the request reaches
the tokens without ever asking for all of them, the model is causal: the derivation is the proof.
"""
