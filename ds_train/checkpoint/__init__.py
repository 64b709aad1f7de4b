"""The output folder: its ledger (the index of its files), atomic commits, weight files and averages."""
