"""The parts of launch/diagnose.py."""
