"""The output folder: its ledger, atomic commits, weight files, averages and exports."""
