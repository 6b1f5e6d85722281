"""Gives traced code a private copy of whatever it can reach, and guards what was found there."""
