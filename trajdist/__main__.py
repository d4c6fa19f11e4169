"""The entry point of `python -m trajdist`, which launchers such as torchrun use."""

from trajdist.cli import main

if __name__ == "__main__":
    main()
