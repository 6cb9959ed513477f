import os
import sys

if __name__ == "__main__":
    # `python -m` puts the working directory, which may be a data set, first on the import path.
    if not sys.flags.safe_path and sys.path[0] != os.path.dirname(os.path.dirname(__file__)):
        del sys.path[0]

    from lookthem.cli.main import main

    sys.exit(main())
