"""Tells the user how a run is going and how it ended: its status, its closing summary and its report."""
