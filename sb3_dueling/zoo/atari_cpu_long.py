"""
The Atari recipe for long CPU runs: three convolutions on full frames.

``--conf sb3_dueling.zoo.atari_cpu_long`` loads it wherever the package is installed.
"""

import yaml

from sb3_dueling.zoo.manager import DEFAULT_CONFIG

hyperparams = yaml.safe_load(DEFAULT_CONFIG.with_name("atari_cpu_long.yml").read_bytes())
