"""The steps that GPU back ends share. Each file has a kernel, and the function that adds it to a program."""
