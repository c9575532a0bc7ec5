"""Drafters that read the target's hidden states, and so run in its process: DFlash, EAGLE-3 and MTP."""
