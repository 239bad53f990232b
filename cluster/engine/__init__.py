"""The only code that imports vLLM, with a folder for each process that it runs in."""
