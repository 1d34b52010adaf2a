"""Turns the user's data into the batch of any step. The modules are best read in the order that the data takes.

1. `corpus` is the entry point. Its `prepare` calls everything below and returns a `Corpus`.
2. `resolve` turns a source's name into files. `sources` lists folders and globs, `splits` reads train, validation and
   test splits from the files' names, and `in_memory` saves data that was given as a Python object.
3. `readers` opens a file and yields its records. `schemas` and `items` decide what each record means.
4. `chat_template` and `replies` render conversations, and `tokenize` gives the tokens and their loss masks.
5. `cache` keeps those tokens on disk, memory-mapped.
6. `holdout` draws the held-out examples, and `copies` finds their duplicates in the training data.
7. `dataset` cuts records into examples, packs them into rows and samples the batches.
8. `summary` tells the user how each source was read and what was left out.
"""
