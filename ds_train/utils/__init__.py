"""Small helpers that every layer uses: errors, logging, text, files, signals and the launcher's variables."""
