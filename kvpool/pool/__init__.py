"""The pool: values by key, in shared memory, on disk and on other hosts."""
