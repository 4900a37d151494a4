"""The last stage: puts compiled code, its description and weights together as an artifact."""

EXECUTORS = ("static", "vm", "debug")
FORMATS = ("onnx", "transformers", "peft")  # to export an artifact in
