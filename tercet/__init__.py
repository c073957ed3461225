"""Tercet: an ONNX inference runtime with CUDA, OpenVINO and CPU providers, and ONNX Runtime's Python API."""

__version__ = "0.1.0"
