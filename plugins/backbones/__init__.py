"""Backbones from timm, torchvision, transformers and ONNX files, and MiDaS-small."""
