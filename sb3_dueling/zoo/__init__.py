"""rl-zoo3 integration. No other part of the package imports ``rl_zoo3``, which patches Gymnasium as it loads."""

ALGO = "dueling_dqn"


def register() -> None:
    """Add ``DuelingDoubleDQN`` to rl-zoo3 as ``dueling_dqn``. It is idempotent."""
    # First, as in the zoo's own scripts: it loads the user's ``custom_envs``, which may import any part of the zoo.
    import rl_zoo3.import_envs
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

    from sb3_dueling import DuelingDoubleDQN
    from sb3_dueling.zoo import games, hub, manager, masked_envs, search_space

    if ALGO in rl_zoo3.ALGOS:
        return
    rl_zoo3.ALGOS[ALGO] = DuelingDoubleDQN
    HYPERPARAMS_SAMPLER[ALGO] = search_space.sample_params
    HYPERPARAMS_CONVERTER[ALGO] = search_space.convert_params
    manager.patch_experiment_manager()
    masked_envs.patch_create_test_env()
    hub.patch_hub_scripts()
    games.register_builtin_games()


# Loading the zoo triggers the startup hook, which calls register(). That has to happen here:
# from inside one of this package's modules, register() would find that module partially initialized.
import rl_zoo3  # noqa: E402, F401
