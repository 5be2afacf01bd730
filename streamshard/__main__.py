"""`python -m streamshard`."""

from streamshard.cli import main

if __name__ == "__main__":
    main()
