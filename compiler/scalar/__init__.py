"""The arithmetic of one element, as data: the derivative, TIR and ONNX all read it."""
