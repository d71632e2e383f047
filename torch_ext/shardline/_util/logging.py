"""The package's logger. Like DeepSpeed's, it prints without being configured."""

import logging

logger = logging.getLogger("shardline")
logger.setLevel(logging.INFO)
logger.propagate = False
_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("[shardline] %(message)s"))
logger.addHandler(_handler)
