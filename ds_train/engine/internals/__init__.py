"""Everything that relies on DeepSpeed's private names or file layout. tests/test_private_names.py checks each name.

Here `engine` is always DeepSpeed's own engine, and `zero` its ZeRO optimizer, which wraps the torch optimizer.
"""
