"""Writes model folders that stock FunASR, funasr_onnx or sherpa-onnx can load."""
