"""Type aliases that several modules share."""

from collections.abc import Mapping

import numpy as np
import torch as th

type Array = np.ndarray | th.Tensor
# A batch in the env's format, on the host.
type Observations = np.ndarray | dict[str, np.ndarray]
# A batch in the network's format, on the host or on its device.
type Inputs = Array | Mapping[str, Array]
