"""Times the fine-tuning of a published model, and embedding with it, beside Transformers."""
