"""
The Atari recipe for a GPU: a residual network with a quantile head.

``--conf sb3_dueling.zoo.atari_fast`` loads it wherever the package is installed.
"""

import yaml

from sb3_dueling.zoo.manager import DEFAULT_CONFIG

hyperparams = yaml.safe_load(DEFAULT_CONFIG.with_name("atari_fast.yml").read_bytes())
