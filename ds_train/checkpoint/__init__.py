"""The output folder: its ledger, atomic commits, weight files and averages."""
