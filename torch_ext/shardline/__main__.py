"""`python -m shardline` is the command `shardline`."""

import sys

from shardline._cli.main import main

sys.exit(main())
