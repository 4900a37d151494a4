"""A language model's texts: from rows, prompts and conversations to tokens, and back."""

from runtime.data.language.codec import Language

__all__ = ["Language"]
