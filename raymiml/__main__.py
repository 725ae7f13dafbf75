"""`python -m raymiml`."""

from raymiml.cli import main

if __name__ == "__main__":
    main(prog_name="raymiml")
