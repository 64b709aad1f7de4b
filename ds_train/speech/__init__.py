"""What every kind of speech model shares: audio, filterbanks, corpus formats and their index, and error rates."""
