"""The raw files of MindSpore and torch_npu."""
