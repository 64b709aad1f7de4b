"""Averages gradients over the ranks in one fixed order, while backward still runs."""
