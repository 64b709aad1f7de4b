"""`ds-train doctor`: tests a machine or a cluster, with no data and no FunASR. examination.py has the sequence."""
