"""Importing this module registers ``MinAtar/<Game>-v1``, with a time limit. MinAtar does not register them on import."""

import gymnasium as gym

GAMES = dict(Asterix="asterix", Breakout="breakout", Freeway="freeway", Seaquest="seaquest", SpaceInvaders="space_invaders")
# The games have no limit of their own, and an idle Seaquest agent never dies.
MAX_EPISODE_STEPS = 10_000

for name, game in GAMES.items():
    gym.register(
        f"MinAtar/{name}-v1",
        entry_point="minatar.gym:BaseEnv",
        max_episode_steps=MAX_EPISODE_STEPS,
        kwargs=dict(game=game, use_minimal_action_set=True),
    )
