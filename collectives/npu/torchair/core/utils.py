"""TorchAir's logger, whose level programs set."""

import logging

logger = logging.getLogger("torchair")
