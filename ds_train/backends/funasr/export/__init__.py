"""Writes model folders that stock FunASR or funasr_onnx can load."""
