"""Code generators: loop IR in, object code out."""
