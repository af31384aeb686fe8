"""Pretrained networks from timm and Hugging Face, without their heads and with their own preprocessing."""
