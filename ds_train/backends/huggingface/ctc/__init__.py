"""What the CTC kinds share: their base class, their vocabulary, and how text is fitted to it."""
