"""Whisper, with its packed windows, timestamps and long-form decoding. Start at backend.py."""
