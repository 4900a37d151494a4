"""Times LoRA on a published language model beside PEFT, and generation beside llama.cpp."""
