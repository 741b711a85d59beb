"""
The Atari recipe for short CPU runs: a small network on 42x42 frames.

``--conf sb3_dueling.zoo.atari_cpu`` loads it wherever the package is installed.
"""

import yaml

from sb3_dueling.zoo.manager import DEFAULT_CONFIG

hyperparams = yaml.safe_load(DEFAULT_CONFIG.with_name("atari_cpu.yml").read_bytes())
