"""Naming the sample or module behind a failure, by running its batch again."""
