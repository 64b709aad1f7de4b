"""Transcribes audio with a model, and scores the transcripts."""
