"""Importing weights: finding the files, reading them safely, and matching them to a backbone."""
