"""Run a script of rl-zoo3 with ``dueling_dqn`` registered, for environments where the startup hook does not run."""

import argparse
import runpy
import sys

SCRIPTS = ("train", "enjoy", "record_video", "push_to_hub", "load_from_hub")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m sb3_dueling", description=__doc__)
    parser.add_argument("script", choices=SCRIPTS, help="the zoo's script; the remaining arguments are passed to it")
    script = parser.parse_args(sys.argv[1:2]).script
    try:
        from sb3_dueling.zoo import ALGO, register
    except ModuleNotFoundError as error:
        parser.error(f'{error}. Install the zoo extra: pip install ".[zoo]" in the sb3-dueling directory.')

    register()
    sys.argv[1:2] = ["--algo", ALGO]  # a later --algo takes precedence
    runpy.run_module(f"rl_zoo3.{script}", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
