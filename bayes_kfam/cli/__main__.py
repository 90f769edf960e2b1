import sys

from bayes_kfam.cli import main

if __name__ == "__main__":
    sys.exit(main())
