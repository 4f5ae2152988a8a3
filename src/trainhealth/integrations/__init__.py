"""One line in a training framework: `lightning` and `huggingface`.

Each imports its framework, so neither is imported from here.
"""
