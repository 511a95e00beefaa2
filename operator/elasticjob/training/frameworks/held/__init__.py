"""Lets a held job resume exactly where it stopped. Its framework trains in its stock loop, at the full size."""
