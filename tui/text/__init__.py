"""Safe text, keys, and the plain panels and lists that everything above is written from."""
