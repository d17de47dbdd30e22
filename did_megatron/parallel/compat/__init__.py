"""Every use of a private or undocumented name of DeepSpeed or Megatron. tests/test_compat.py checks each."""
