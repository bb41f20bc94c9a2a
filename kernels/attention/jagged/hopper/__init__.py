"""The TileLang programs of the `tilelang` backend. Importing one of them imports TileLang."""
