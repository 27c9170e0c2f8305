"""`python -m optx`."""

from optx.cli.main import main

if __name__ == "__main__":
    main()
