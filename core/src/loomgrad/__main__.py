import sys

from loomgrad.cli import main

sys.exit(main())
