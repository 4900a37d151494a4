"""The C target on an emulated Cortex-M: its memory, its instructions, and learning on it."""
